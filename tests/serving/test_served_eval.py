"""`eval --policy.url`: our server's scores are Python's, and any other server can be scored."""

import numpy as np
import pytest
import torch

from lerobot_like import evaluate, load_policy
from lerobot_like.evaluation.served.config import ServedConfig
from lerobot_like.features import ACTION, STATE, Feature
from lerobot_like.policies.storage import save_policy
from lerobot_like.serving import access
from lerobot_like.serving.checkpoint import predictor_for
from tests.evaluation.probe import CAMERA, PROBE, ProbeConfig
from tests.helpers import read_json, refusal, run_here, tiny_policy
from tests.serving.servers import Clock, Running, bare_server

ENV = {"type": "gym", "task": "tests.evaluation.probe:Probe-v0"}
SMALL = {"n_episodes": 3, "batch_size": 2, "n_videos": 0}
QUICK = [*PROBE, "--eval.n_episodes=2", "--eval.n_videos=0", "--num_sim_workers=0"]


def actions_in(policy, folder, **flags):
    ProbeConfig.received.clear()
    info = evaluate(policy, folder, env=ENV, eval=SMALL | flags, num_sim_workers=0)
    return np.array([ProbeConfig.received[row["seed"]] for row in info["per_episode"]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "delays"),
    [
        ("act", {"n_action_steps": 3}, [0, 2]),
        ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.1}, [0]),
        ("diffusion", {"n_action_steps": 2}, [0]),
        ("flow", {"n_action_steps": 2}, [0, 1]),
        ("tdmpc", {}, [0]),
    ],
)
def test_the_simulator_gets_the_same_actions_through_the_server_as_in_python(kind, settings, delays, tmp_path):
    policy = tiny_policy(kind, {STATE: [3]} | ({} if kind == "tdmpc" else {CAMERA: [3, 16, 24]}), **settings)
    save_policy(
        tmp_path / "policy", policy.config, {key: each.contiguous() for key, each in policy.state_dict().items()}
    )
    with Running(predictor_for(load_policy(tmp_path / "policy"), {})) as server:
        for delay in delays:
            expected = actions_in(tmp_path / "policy", tmp_path / f"python{delay}", inference_delay=delay)
            served = actions_in(server.url, tmp_path / f"served{delay}", inference_delay=delay)
            assert served.shape == (3, 6, 2) and np.abs(expected[0] - expected[1]).max() > 1e-2
            np.testing.assert_allclose(served, expected, rtol=0, atol=1e-4)
    assert read_json(tmp_path / "served0/eval_info.json")["policy"]["url"] == server.url


def test_chunks_for_another_task_are_left_out_of_the_ensemble():
    with bare_server(lambda request: {"actions": np.full((4, 1), float(len(request["prompt"])))}) as url:
        action = {ACTION: Feature("ACTION", (1,))}
        modes = {"normalization_mapping": {"ACTION": "IDENTITY"}}
        policy = ServedConfig(
            url=url, n_action_steps=1, temporal_ensemble_coeff=0, output_features=action, **modes
        ).make()
        actions = [policy.select_action({STATE: torch.zeros(1, 2), "task": [task]}) for task in ("go", "go", "stop")]
        policy.reset()
    assert [each.item() for each in actions] == [2, 2, 4]


def test_a_server_with_no_metadata_gets_plain_observations_and_its_chunks_are_played_out(tmp_path, capsys):
    requests = []

    def answer(request):
        requests.append(request)
        return {"actions": np.arange(4.0)[:, None].repeat(2, 1)}

    def played(name, *flags):
        assert run_here("eval", f"--policy.url={url}", *QUICK, f"--output_dir={tmp_path / name}", *flags) == 0
        return [action[0] for action in ProbeConfig.received[1000]]

    with bare_server(answer) as url:
        assert played("whole", "--eval.instruction=go", f"--rename_map={{{CAMERA}: image}}") == [0, 1, 2, 3, 0, 1]
        first = requests[0]
        assert first.keys() == {"image", STATE, "prompt"} and first["prompt"] == "go"
        assert (first["image"].shape, first["image"].dtype, first[STATE].shape) == ((16, 24, 3), np.uint8, (3,))
        assert played("part", "--policy.n_action_steps=2", "--eval.image_shift=1") == [0, 1, 0, 1, 0, 1]
        assert played("late", "--eval.inference_delay=1") == [0, 1, 2, 3, 1, 2]
        assert "switched plainly" in capsys.readouterr().err
        assert read_json(tmp_path / "late/eval_info.json")["eval"]["real_time_chunking"] is False
        assert not any("seed" in request or "committed_actions" in request for request in requests)
        assert run_here("compare", f"--runs=[{tmp_path}/whole,{tmp_path}/late]", f"--output_dir={tmp_path}/both") == 0
        for flag, problem in {
            "--policy.n_action_steps=5": "more than the 4",
            "--eval.inference_delay=3": "at most 2",
            "--eval.state_noise=0.1": "no statistics",
            "--policy.device=cpu": "--policy.device does not apply",
            "--policy.path=run": "--policy.path does not apply",
            "--dataset.root=data": "scored in a simulator",
        }.items():
            assert problem in refusal(
                capsys, "eval", f"--policy.url={url}", *QUICK, f"--output_dir={tmp_path}/no", flag
            )
    assert not (tmp_path / "no/eval_info.json").exists()


def test_a_server_that_does_not_fit_or_is_not_there_is_refused_and_it_cannot_choose_what_is_imported(tmp_path, capsys):
    def refused(url, *flags):
        return refusal(capsys, "eval", f"--policy.url={url}", f"--output_dir={tmp_path}", *flags)

    with bare_server(lambda request: {"actions": np.zeros((4, 7))}) as url:
        assert "have 7 dimensions, but the environment takes 2" in refused(url, *QUICK)
        assert "remembers no environment" in refused(url)
    clock = Clock()
    clock.remembered = {"env": ENV, "eval": {"seen_seeds": [[0, 9]]}}
    with Running(clock) as server:
        assert "imports a module" in refused(server.url)
        assert f"expects {STATE} at size 2" in refused(server.url, f"--env.task={ENV['task']}")
    with access.bind("127.0.0.1", 0) as deaf:
        assert "no policy server answers" in refused(f"ws://127.0.0.1:{deaf.getsockname()[1]}", *QUICK)
