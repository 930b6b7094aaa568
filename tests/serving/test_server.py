"""The server's own behaviour, around a policy whose actions say which request they are for."""

import gc
import http.client
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from lerobot_like import InputError, RunError
from lerobot_like.features import STATE
from lerobot_like.policies.language.config import Language
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.serving import access, protocol
from lerobot_like.serving.batcher import Batcher
from lerobot_like.serving.client import ServerGone
from lerobot_like.serving.connection import Connection
from lerobot_like.serving.limits import ActionLimits
from lerobot_like.serving.predictor import Request, Session
from tests.serving.servers import PATIENCE_S, POISON, Clock, Running, at, openpi, wait_until


def opened(server, key=None):
    return Connection(server.url, key, PATIENCE_S)


def status_of(server, path, **headers):
    connection = http.client.HTTPConnection(server.url.removeprefix("ws://"), timeout=PATIENCE_S)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        return response.status


@pytest.mark.filterwarnings("ignore:connect")
def test_openpis_client_and_broker_work_unchanged_with_their_own_keys_and_a_key():
    flags = {"rename_map": {"arm.joints": STATE}, "limits": {"high": 6}}
    with Running(Clock(), "secret", **flags) as server:
        client = openpi("websocket_client_policy").WebsocketClientPolicy(server.url, api_key="secret")
        assert list(client.get_server_metadata()["inputs"]) == ["arm.joints"]
        with pytest.raises(RuntimeError, match=r"has no arm\.joints, only state"):
            client.infer({"state": np.zeros(2)})
        broker = openpi("action_chunk_broker").ActionChunkBroker(client, action_horizon=3)
        replies = [broker.infer({"arm": {"joints": [step, step]}, "prompt": "go"}) for step in range(5)]
    assert [reply["actions"].tolist() for reply in replies] == [[0, 0], [0, 1], [0, 2], [3, 3], [3, 4]]
    assert replies[0]["server_timing"]["infer_ms"] > 0


def test_a_missing_history_is_repeated_with_one_warning_and_never_taken_from_earlier_requests(capsys):
    clock = Clock(n_obs_steps=2)
    with Running(clock) as server, opened(server) as connection:
        connection.infer({STATE: np.float32([[1, 1], [2, 2]])})
        assert capsys.readouterr().err == ""
        connection.infer(at(5)), connection.infer(at(9))
        with pytest.raises(InputError, match=rf"{STATE} as \(2, 2\), but got \(3, 2\)"):
            connection.infer({STATE: np.zeros((3, 2))})
    assert [request.observation[STATE][:, 0].tolist() for (request,) in clock.batches] == [[1, 2], [5, 5], [9, 9]]
    assert capsys.readouterr().err.count(f"no history for {STATE}") == 1


def test_bad_requests_get_errors_that_name_the_key_and_one_line_in_the_log(capsys):
    bad = [(STATE, np.float32([0, np.nan])), (STATE, np.zeros(3)), (STATE, "text"), ("seed", -1), ("seed", 0.5)]
    bad += [("reset", "yes"), ("previous_action", [1]), ("committed_actions", np.zeros((8, 2)))]
    bad += [("committed_actions", np.full((1, 2), np.inf)), ("planned_actions", np.zeros((2, 3)))]
    with Running(Clock()) as server, opened(server) as connection:
        for key, value in bad:
            with pytest.raises(InputError, match=f"refused the request: .*{key}"):
                connection.infer(at(0, **{key: value}))
        assert connection.infer(at(3, seed=None, unused=np.full(2, np.nan))).actions[0].tolist() == [3, 3]
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("steps", [[1, 2, 3, 4], [1, POISON, 3, 4]])
def test_waiting_requests_share_a_batch_and_one_that_fails_or_leaves_disturbs_no_other(steps):
    clock = Clock()
    clock.is_open.clear()
    with Running(clock, max_batch_size=3) as server, ExitStack() as stack, ThreadPoolExecutor(5) as pool:
        first, *others = (stack.enter_context(opened(server)) for _ in range(5))
        abandoned = pool.submit(first.infer, at(0))
        wait_until(lambda: clock.batches)
        first.close()
        replies = []
        for connection, step in zip(others, steps, strict=True):
            replies.append(pool.submit(connection.infer, at(step)))
            wait_until(lambda: server.n_queued == len(replies))
        clock.is_open.set()
        assert isinstance(abandoned.exception(), ServerGone)
        for reply, step in zip(replies, steps, strict=True):
            if step == POISON:
                assert isinstance(reply.exception(), RunError) and "poisoned" in str(reply.exception())
            else:
                assert reply.result().actions[0, 0] == step
    assert [*map(len, clock.batches)] == ([1, 3, 1, 1, 1, 1] if POISON in steps else [1, 3, 1])


@pytest.mark.slow
def test_neither_a_request_that_fails_nor_a_client_that_vanishes_leaves_its_message_in_memory():
    def is_freed():
        return tracemalloc.get_traced_memory()[0] < size / 2

    size, clock = 2**22, Clock()
    ballast = np.zeros(size, np.uint8)
    with Running(clock) as server, opened(server) as connection, ExitStack() as stack:
        gc.disable(), stack.callback(gc.enable)
        tracemalloc.start(), stack.callback(tracemalloc.stop)
        with pytest.raises(RunError):
            connection.infer(at(POISON, ballast=ballast))
        connection.infer(at(0)), clock.batches.clear()
        wait_until(is_freed)
        connection.infer(at(0, ballast=ballast)), clock.batches.clear()
        connection._cut()
        wait_until(is_freed)


def test_a_stop_answers_the_requests_that_have_arrived_and_then_closes():
    clock = Clock()
    clock.is_open.clear()
    with Running(clock) as server, opened(server) as one, opened(server) as other, ThreadPoolExecutor(2) as pool:
        running = pool.submit(one.infer, at(1))
        wait_until(lambda: clock.batches)
        queued = pool.submit(other.infer, at(2))
        wait_until(lambda: server.n_queued)
        server.request_stop()
        clock.is_open.set()
        assert [each.result().actions[0, 0] for each in (running, queued)] == [1, 2]
        with pytest.raises(ServerGone, match="going away"):
            one.infer(at(3))


def test_the_key_is_needed_for_all_but_the_health_check_and_web_pages_are_refused(monkeypatch):
    with Running(Clock(), "secret") as server:
        assert status_of(server, "/healthz") == 200
        assert status_of(server, "/healthz", Origin="null") == 403
        for key in None, "secre", "secrets", "SECRET":
            with pytest.raises(InputError, match=protocol.KEY_VARIABLE):
                opened(server, key)
        assert status_of(server, "/", Authorization="Bearer secret") == 401
        headers = {"Authorization": "Api-Key secret"}
        with pytest.raises(InvalidStatus, match="403"), connect(server.url, origin="null", additional_headers=headers):
            pass
        monkeypatch.setenv(protocol.KEY_VARIABLE, "secret\n")
        with opened(server) as connection:
            assert connection.infer(at(1)).actions.shape == (8, 2)


def test_the_limits_on_connections_and_size_hold_and_give_their_room_back(capsys):
    with Running(Clock(), max_connections=2, max_message_mb=1) as server, opened(server) as bystander:
        with opened(server) as greedy:
            with pytest.raises(ServerGone, match="--max_connections=2"):
                opened(server)
            assert status_of(server, "/healthz") == 200
            with pytest.raises(ServerGone):
                greedy.infer(at(1, ballast=np.zeros(2**20, np.uint8)))
        wait_until(lambda: len(server.server._clients) == 1)
        with opened(server) as newcomer:
            assert [each.infer(at(2)).actions[0, 0] for each in (bystander, newcomer)] == [2, 2]
    assert "--max_message_mb=1" in capsys.readouterr().err


@pytest.mark.slow
def test_the_default_limit_has_room_for_six_full_hd_cameras_with_history():
    cameras = {f"camera{index}": np.zeros((2, 1080, 1920, 3), np.uint8) for index in range(6)}
    with Running(Clock()) as server, opened(server) as connection:
        assert connection.infer(at(1, **cameras)).actions[0, 0] == 1


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "robot.invalid", "127.0.0.1.invalid", "0", " "])
def test_another_address_needs_a_key_or_a_flag(host, capsys):
    """This opens no socket."""
    with pytest.raises(InputError, match=f"{protocol.KEY_VARIABLE}.*--allow_no_key"):
        access.checked_host(host, None, allow_no_key=False)
    assert access.checked_host(host, "key", allow_no_key=False) == host.strip() and not capsys.readouterr().err
    assert access.checked_host(host, None, allow_no_key=True) == host.strip() and "anyone" in capsys.readouterr().err


def test_loopback_needs_no_key_and_a_port_in_use_is_refused():
    hosts = [access.checked_host(host, None, False) for host in (" LocalHost", "127.0.0.1", "[::1]")]
    assert hosts == ["127.0.0.1", "127.0.0.1", "::1"]
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="another --port"):
        access.bind(*taken.getsockname())


@settings(max_examples=40)
@given(arrays(np.float32, (7, 2), elements=st.floats(-4, 4, width=32)))
def test_held_actions_are_within_the_limits_and_stay_as_they_are_if_held_again(values):
    limits, previous, actions = ActionLimits(2, [-1, -3], 2, [0.5, 3]), values[0].clip([-1, -3], 2), values[1:]
    held, acted = limits.hold(actions, previous)
    assert (held >= [-1, -3]).all() and (held <= 2).all()
    assert (np.abs(np.diff([previous, *held], axis=0)) <= np.add([0.5, 3], 1e-6)).all()
    assert bool(acted) == (held != actions).any()
    assert limits.hold(held, previous)[1] == {}


def test_limits_say_when_they_act_and_start_from_what_the_robot_last_did(capsys):
    def meant(request):
        reply = connection.infer(request)
        return reply.actions[:3, 1].tolist(), reply.is_limited

    limits = {"high": [100, 20], "max_change": 2}
    with Running(Clock(), limits=limits) as server, opened(server) as connection:
        assert meant(at(5, previous_action=[5, 4])) == ([5, 6, 7], False) and not capsys.readouterr().err
        assert meant(at(5, previous_action=[5, 0])) == ([2, 4, 6], True)
        assert "--limits.max_change held back meant" in capsys.readouterr().err
        assert meant(at(19)) == ([19, 20, 20], True)
        log = capsys.readouterr().err
        assert "--limits.high held back meant" in log and "cannot hold a chunk's first action" in log
        assert meant(at(12, committed_actions=[[12, 0]])) == ([0, 2, 4], True)
    with Running(Clock(), limits=limits | {"from_state": True}) as server, opened(server) as connection:
        assert connection.infer({STATE: [0, 5]}).actions[:3, 0].tolist() == [2, 4, 5]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"limits": {"low": [0, 0, 0]}}, "3 values, but the action has 2"),
        ({"limits": {"low": 1, "high": [2, 0]}}, "above --limits.high in dimension 1"),
        ({"limits": {"max_change": [1, 0]}}, "above 0"),
        ({"rename_map": {"a": "b"}}, f"the policy reads {STATE}"),
        ({"default_prompt": "go"}, "reads no language"),
    ],
)
def test_flags_that_do_not_fit_the_policy_are_refused(flags, problem):
    with pytest.raises(InputError, match=problem):
        Running(Clock(), **flags)


def test_a_language_policy_gets_its_prompts_embedding_and_a_slow_encoder_holds_up_nobody_else(monkeypatch, capsys):
    def encode(sentences, *details):
        encoded.extend(sentences)
        assert may_finish.wait(PATIENCE_S)
        return np.float32([[0.1, 0.9]])

    clock, encoded, may_finish = Clock(), [], threading.Event()
    language = Language("none", "none", "0" * 16, 2, ["open it", "close it"])
    clock.known_tasks = KnownTasks(language, np.eye(2, dtype=np.float32), snaps=True)
    monkeypatch.setattr("lerobot_like.policies.language.encoder.embed", encode)
    with Running(clock) as server, opened(server) as one, opened(server) as other, ThreadPoolExecutor(1) as pool:
        for request in at(0), at(0, prompt=" "), at(0, prompt=3), at(0, prompt="a" * 10_001):
            with pytest.raises(InputError, match="prompt"):
                one.infer(request)
        slow = pool.submit(other.infer, at(0, prompt="shut it"))
        wait_until(lambda: encoded)
        one.infer(at(0, prompt=" open  it")), one.infer(at(0, task=b"open it")), one.infer(at(0, task_embedding=[3, 4]))
        may_finish.set()
        slow.result(), other.infer(at(0, prompt="shut it"))
    with Running(clock, default_prompt="Close it") as server, opened(server) as connection:
        connection.infer(at(0))
    embeddings = [request.observation["task_embedding"].tolist() for (request,) in clock.batches]
    assert embeddings == [[1, 0], [1, 0], [3, 4], [0, 1], [0, 1], [0, 1]] and encoded == ["shut it"]
    assert capsys.readouterr().err.count("the policy reads") == 1


def test_the_range_holds_even_if_the_previous_action_was_outside_it():
    held, _ = ActionLimits(1, -1, 1, 0.5).hold(np.zeros((3, 1), np.float32), np.float32([9]))
    assert held[:, 0].tolist() == [0.5, 0, 0]


def test_only_requests_of_one_shape_share_a_batch():
    clock = Clock()
    batcher = Batcher(clock, max_size=8, max_bytes=2**20)
    for width in 2, 3, 2:
        batcher.submit(Request(Session("a robot"), {STATE: np.zeros(width, np.float32)}))
    batcher.close()
    assert [[len(request.observation[STATE]) for request in batch] for batch in clock.batches] == [[2, 2], [3]]
