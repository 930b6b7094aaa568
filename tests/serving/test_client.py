"""The client against a server whose replies arrive at the steps that each test chooses."""

import sys
import threading
from concurrent.futures import wait

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lerobot_like import InputError, RunError
from lerobot_like.features import STATE
from lerobot_like.serving import access
from lerobot_like.serving.client import PolicyClient, ServerGone, ServerLate
from tests.helpers import run_apart
from tests.serving.servers import PATIENCE_S, Clock, Running, at, bare_server

SLOW_ROBOT = {"fps": 1 / PATIENCE_S, "timeout_s": PATIENCE_S}  # No time on the clock counts as more than one step.


def deliver(client, clock):
    """Let the reply that is on its way arrive."""
    clock.is_open.set()
    wait([client._pending.future])
    clock.is_open.clear()


def start(client, clock):
    clock.is_open.set()
    action = client.select_action(at(0))
    clock.is_open.clear()
    return action.tolist()


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(1, 3))
def test_it_asks_ahead_with_its_history_and_committed_actions_and_drops_stale_steps(delay, n_action_steps, n_obs_steps):
    clock = Clock(n_obs_steps, chunk_size=9, n_action_steps=n_action_steps)
    clock.inpaints = True  # So that the server leaves its chunks as they are.
    with Running(clock) as server, PolicyClient(server.url, patience_s=0, **SLOW_ROBOT) as client:
        actions, frame = [start(client, clock)], at(0)
        for step in range(1, 20):
            if client._pending and step - client._pending.step == delay:
                deliver(client, clock)
            frame[STATE][:] = step  # As a driver that reuses its buffer does.
            actions.append(client.select_action(frame).tolist())
        clock.is_open.set()
    requests = {int(each.observation[STATE].flatten()[-1]): each for (each,) in clock.batches}
    assert actions == [[max(seen for seen in requests if seen + delay <= step or not seen), step] for step in range(20)]
    assert max(np.diff([*requests])) <= max(n_action_steps, delay)
    for index, (step, request) in enumerate(requests.items()):
        history = [max(0, step - age) for age in reversed(range(n_obs_steps))]
        assert request.observation[STATE].reshape(-1, 2)[:, 0].tolist() == history
        assert request.resets == (step == 0)
        if index > 1:  # It has seen the delay by now.
            assert request.overlap.n_committed == min(delay + 1, [*requests][index - 1] + 9 - step)
            assert request.overlap.actions[0, :delay].tolist()[: 20 - step] == actions[step : step + delay]
            assert request.previous_action.tolist() == actions[step - 1]


def test_a_late_server_is_reported_at_each_step_and_a_chunk_that_is_all_stale_is_not_played():
    clock = Clock(chunk_size=3, n_action_steps=3)
    with Running(clock) as server, PolicyClient(server.url, patience_s=0.001, **SLOW_ROBOT) as client:
        start(client, clock)
        assert [client.select_action(at(step)).tolist() for step in (1, 2)] == [[0, 1], [0, 2]]
        for step in 3, 4:
            if step == 4:
                deliver(client, clock)  # It was for steps 1 to 3.
            with pytest.raises(ServerLate, match=f"step {step}"):
                client.select_action(at(step))
        deliver(client, clock)
        assert client.select_action(at(5)).tolist() == [4, 5]
        clock.is_open.set()


def test_a_reset_discards_the_reply_on_its_way_and_a_seed_decides_each_requests():
    clock = Clock(n_obs_steps=2, n_action_steps=1)
    with Running(clock) as server, PolicyClient(server.url, **SLOW_ROBOT) as client:
        client.reset(seed=3)
        start(client, clock), client.select_action(at(1))
        client.reset(seed=3)
        clock.is_open.set()
        with pytest.raises(InputError, match=STATE):
            client.select_action(at(np.nan))
        assert client.select_action(at(50)).tolist() == [50, 50]
    first, second, again = (request for (request,) in clock.batches)
    assert again.resets and again.seed == first.seed != second.seed and (again.observation[STATE] == 50).all()


def test_without_prefetch_it_plays_chunks_as_a_policy_does_with_temporal_ensembling_too():
    with Running(Clock()) as server, PolicyClient(server.url, prefetch=False) as client:
        assert [client.select_action(at(step)).tolist() for step in range(9)] == [[n // 4 * 4, n] for n in range(9)]
    clock = Clock(chunk_size=2, n_action_steps=1, temporal_ensemble_coeff=np.log(3).item())
    with Running(clock) as server, PolicyClient(server.url, prefetch=False) as client:
        actions = [client.select_action(at(step)) for step in range(3)]
    np.testing.assert_allclose(actions, [[0, 0], [0.25, 1], [1.25, 2]], rtol=1e-6)


def test_it_keeps_the_servers_limit_where_a_late_chunk_takes_over(capsys):
    clock = Clock(chunk_size=20, n_action_steps=10)
    clock.inpaints = True
    with Running(clock, limits={"max_change": 1}) as server, PolicyClient(server.url, **SLOW_ROBOT) as client:
        actions = [start(client, clock), *(client.select_action(at(step)) for step in range(1, 16))]
        assert client.n_limited == 0
        deliver(client, clock)
        actions += [client.select_action(at(step)) for step in range(16, 19)]
        clock.is_open.set()
    assert [action[0] for action in actions[-4:]] == [0, 1, 2, 3] and client.n_limited > 0
    assert capsys.readouterr().err.count("action limits have acted") == 1


@pytest.mark.slow
def test_a_server_that_stops_or_hangs_or_is_not_there_is_gone():
    with Running(Clock()) as server:
        client = PolicyClient(server.url)
        client.select_action(at(0))
    with client, pytest.raises(ServerGone, match="going away"):
        client.select_action(at(1))  # Though its chunk has actions left.
    released = threading.Event()
    with bare_server(lambda request: released.wait(PATIENCE_S) and {}) as url:
        with PolicyClient(url, fps=10, timeout_s=2) as client, pytest.raises(ServerGone, match="answer within 2 s"):
            client.select_action(at(0))
        released.set()
    with access.bind("127.0.0.1", 0) as deaf, pytest.raises(ServerGone, match="no policy server answers"):
        PolicyClient(f"ws://127.0.0.1:{deaf.getsockname()[1]}")


def test_another_server_gets_the_observation_alone_and_its_replies_are_checked():
    replies = [
        {"actions": np.ones((1, 2))},
        {"actions": np.full((1, 2), np.nan)},
        {"action": 1},
        "Traceback\nKeyError: x",
    ]
    requests = []
    with bare_server(lambda request: requests.append(request) or replies.pop(0)) as url:
        with pytest.raises(InputError, match="fps="):
            PolicyClient(url)
        with PolicyClient(url, **SLOW_ROBOT) as client:
            assert client.select_action({"images": {"top": np.zeros(2)}, "prompt": "go"}).tolist() == [1, 1]
            for kind, problem in (RunError, "not finite"), (RunError, "no array of actions"), (InputError, "KeyError"):
                with pytest.raises(kind, match=problem):
                    client.select_action(at(1))
    assert list(requests[0]) == ["images", "prompt"] and list(requests[1]) == [STATE]


@pytest.mark.parametrize(
    "url", ["127.0.0.1:0", "http://127.0.0.1:0", "ws://", "ws://127.0.0.1:x", "ws://a:b@127.0.0.1:0"]
)
def test_a_bad_address_is_refused_before_any_connection(url, monkeypatch):
    monkeypatch.delattr("lerobot_like.serving.connection.connect")
    with pytest.raises(InputError, match="address"):
        PolicyClient(url)


@pytest.mark.slow
def test_importing_it_takes_only_numpy_msgpack_and_websockets():
    program = "import sys; old = {*sys.modules}; import lerobot_like.serving.client; print(*{*sys.modules} - old)"
    packages = {name.partition(".")[0] for name in run_apart([sys.executable, "-c", program]).stdout.split()}
    others = {name for name in packages - sys.stdlib_module_names if "cython" not in name and name[0] != "_"}
    assert others == {"lerobot_like", "numpy", "msgpack", "websockets"}
