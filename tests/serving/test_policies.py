"""Real policies behind the server: it gives what Python does, alone or in a batch."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from lerobot_like import InputError, RunError, export, load_policy
from lerobot_like.features import STATE
from lerobot_like.policies.storage import save_policy
from lerobot_like.serving import protocol
from lerobot_like.serving.checkpoint import predictor_for
from lerobot_like.serving.client import PolicyClient, ServerGone
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.connection import Connection
from lerobot_like.serving.notices import Notices
from lerobot_like.serving.predictor import Session
from lerobot_like.serving.requests import RequestReader
from tests.helpers import REPOSITORY, command, refusal, run_here, tiny_policy, train_toy
from tests.language.material import write_cached_encoder, write_tasks
from tests.serving.servers import PATIENCE_S, Running

CAMERA = "observation.images.front"
INPUTS = {CAMERA: [3, 16, 24], STATE: [3]}
CLOSE = {"rtol": 0, "atol": 1e-4}


def observed(seed, *leading):
    generator = np.random.default_rng(seed)
    image = generator.integers(256, size=(*leading, 16, 24, 3), dtype=np.uint8)
    return {CAMERA: image, STATE: generator.standard_normal((*leading, 3), np.float32)}


def batched(values):
    return {key: array[None] for key, array in values.items()}


def in_one_batch(predictor, requests, sessions):
    reader = RequestReader(predictor, ServeConfig(), Notices())
    read = [reader.read(protocol.pack(each), session) for each, session in zip(requests, sessions, strict=True)]
    assert all(each.batch_key == read[0].batch_key for each in read)
    return predictor.predict(read)


@pytest.mark.parametrize("kind", ["act", "diffusion", "flow"])
def test_a_chunk_is_pythons_for_the_same_history_seed_and_committed_actions(kind):
    policy = tiny_policy(kind, INPUTS).eval()
    history = (policy.n_obs_steps,) if policy.n_obs_steps > 1 else ()
    overlap = {"committed_actions": np.float32([[0.1, 0.2]] * 2), "planned_actions": np.float32([[0.3, 0.4]])}
    predictor = predictor_for(policy, {})
    with Running(predictor) as server, Connection(server.url, None, PATIENCE_S) as connection:
        server.server.warm_up()
        for extra in {}, overlap:
            requests = [observed(seed, *history) | extra for seed in range(3)]
            expected = [policy.predict_action_chunk(batched(each), seeds=[7 + n])[0] for n, each in enumerate(requests)]
            requests = [each | {"seed": 7 + n} for n, each in enumerate(requests)]
            np.testing.assert_allclose([connection.infer(each).actions for each in requests], expected, **CLOSE)
            if predictor.inpaints or not extra:
                np.testing.assert_allclose(in_one_batch(predictor, requests, [Session("")] * 3), expected, **CLOSE)
        unseeded = [connection.infer(observed(0, *history)).actions for _ in range(2)]
        assert (unseeded[0] == unseeded[1]).all() == (kind == "act")
        with pytest.raises(InputError, match=f"{CAMERA} is float32 with values from"):
            connection.infer(requests[0] | {CAMERA: requests[0][CAMERA].astype(np.float32)})
        assert connection.metadata["chunk_size"] == len(unseeded[0])


def test_tdmpc_keeps_a_plan_for_each_connection_until_a_reset_even_through_a_batch_that_fails():
    policy = tiny_policy("tdmpc", {STATE: [3]}, n_action_repeats=1).eval()
    expected = []
    for seed in 4, 5:
        policy.reset([seed])
        expected.append([policy.select_action(observed(step)) for step in range(3)])
    predictor, sessions = predictor_for(policy, {}), [Session("one"), Session("other")]
    for _ in range(2):
        first = in_one_batch(predictor, [observed(0) | {"seed": 4, "reset": True}], sessions[:1])
        with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="NaN"):
            patch.setattr(policy.normalizer, "unnormalize", lambda key, values: values * torch.nan)
            in_one_batch(predictor, [observed(1)] * 2, sessions)
        second = in_one_batch(predictor, [observed(1), observed(0) | {"seed": 5, "reset": True}], sessions)
        third = in_one_batch(predictor, [observed(2), observed(1)], sessions)
        np.testing.assert_allclose([first[0, 0], second[0, 0], third[0, 0]], expected[0], **CLOSE)
        np.testing.assert_allclose([second[1, 0], third[1, 0]], expected[1][:2], **CLOSE)


@pytest.mark.slow
def test_a_plug_in_is_served_a_step_at_a_time_with_a_state_for_each_connection(plugin, tmp_path, monkeypatch):
    flags = ["--policy.type=mlp", "--env.type=reach", "--steps=1", "--record.n_episodes=2", "--eval_freq=0"]
    assert run_here("train", *flags, "--policy.device=cpu", f"--output_dir={tmp_path}") == 0
    policy, observation = load_policy(tmp_path), {STATE: np.zeros(2), "observation.environment_state": np.ones(2)}
    action, kind = policy.select_action(batched(observation))[0].numpy(), type(policy)
    plain = kind.select_action

    def counting(self, observation):
        self.n_calls += 1
        return plain(self, observation) + self.n_calls

    monkeypatch.setattr(kind, "select_action", counting)
    monkeypatch.setattr(kind, "reset", lambda self, seeds: setattr(self, "n_calls", 0))
    with (
        Running(predictor_for(policy, {})) as server,
        PolicyClient(server.url, patience_s=PATIENCE_S) as one,
        PolicyClient(server.url) as other,
    ):
        actions = [client.select_action(observation) for client in (one, one, other, one)]
        one.reset()
        actions.append(one.select_action(observation))
    np.testing.assert_allclose(actions - action, np.transpose([[1, 2, 1, 3, 1]] * 2), **CLOSE)


@pytest.mark.slow
def test_a_language_policy_does_its_prompts_task_and_says_at_the_start_if_it_has_no_encoder(
    tmp_path, capsys, monkeypatch
):
    tasks = ["move left", "move right"]
    data, encoder = write_tasks(tmp_path / "data", [[task] * 4 for task in tasks]), tmp_path / "encoder"
    flag = f"--policy.language_encoder={write_cached_encoder(encoder)}"
    policy = load_policy(train_toy(data, tmp_path / "run", flag, "--steps=1"))
    expected = policy.predict_action_chunk({STATE: np.zeros((2, 3)), "task": tasks})
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with Running(predictor_for(policy, {})) as server, PolicyClient(server.url) as client:
        server.server.warm_up()
        assert "only the sentences that the policy knows" in capsys.readouterr().err
        for task, chunk in zip(client.metadata["tasks"], expected, strict=True):
            client.reset()
            np.testing.assert_allclose(client.select_action({STATE: np.zeros(3), "prompt": task}), chunk[0], **CLOSE)
        client.reset()
        with pytest.raises(InputError, match=r"prompt cannot be read.*move left"):
            client.select_action({STATE: np.zeros(3), "prompt": "dance"})
    assert (expected[0] - expected[1]).abs().max() > 1e-3


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A flow policy, and its ONNX export."""
    folder, policy = tmp_path_factory.mktemp("flow"), tiny_policy("flow", {STATE: [3]}).eval()
    save_policy(folder / "policy", policy.config, policy.state_dict())
    return policy, folder / "policy", export(folder / "policy", folder / "onnx", format="onnx")


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_an_export_is_served_without_torch_says_that_it_blends_and_stops_on_a_signal(saved, stop, status, tmp_path):
    policy, _, exported = saved
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{REPOSITORY}", protocol.KEY_VARIABLE: "secret"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("serve", f"--policy.path={exported}", "--port=0"), env=variables, **pipes) as server:
        try:
            url = re.search(r"ws://127\.0\.0\.1:\d+", server.stdout.readline() or server.stderr.read())[0]
            with Connection(url, "secret", PATIENCE_S) as connection:
                request, committed = observed(0, 2) | {"seed": 3}, np.float32([[9, 9]])
                plain = connection.infer(request).actions
                fitted = [connection.infer(request | {"committed_actions": committed}).actions for _ in range(2)][-1]
                server.send_signal(stop)
                printed, warned = server.communicate(timeout=PATIENCE_S)
                with pytest.raises(ServerGone, match="going away"):
                    connection.infer(request)
        finally:
            server.kill()
    np.testing.assert_allclose(plain, policy.predict_action_chunk(batched(observed(0, 2)), seeds=[3])[0], **CLOSE)
    assert (fitted[0] == 9).all() and (fitted[1] > plain[1]).all() and np.allclose(fitted[-1], plain[-1])
    assert (server.returncode, printed) == (status, "stopped by a signal\n")
    assert len(warned.splitlines()) == 1 and "cannot inpaint" in warned


@pytest.mark.slow
def test_nothing_listens_until_the_policy_is_warm_and_bad_flags_are_refused(saved, capsys, monkeypatch):
    _, checkpoint, exported = saved
    calls = []
    monkeypatch.setattr("lerobot_like.serving.checkpoint._Chunks.predict", lambda self, batch: calls.append(len(batch)))
    monkeypatch.setattr("lerobot_like.serving.access.listen", lambda listener: sys.exit(calls))
    with pytest.raises(SystemExit, match=r"\[1, 2, 1, 1\]"):
        run_here("serve", f"--policy.path={checkpoint}", "--port=0", "--policy.device=cpu")
    monkeypatch.delattr("lerobot_like.serving.access.bind")
    assert "no policy to serve" in refusal(capsys, "serve")
    assert protocol.KEY_VARIABLE in refusal(capsys, "serve", f"--policy.path={checkpoint}", "--host=0.0.0.0")
    assert "--policy.horizon cannot" in refusal(capsys, "serve", f"--policy.path={exported}", "--policy.horizon=4")
