"""`export --format=onnx`. An export takes seconds, so each one here joins several features."""

import json
import logging
import shutil
import sys
import tarfile

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.torch import load_file

from lerobot_like import InputError, RunError, load_policy
from lerobot_like.features import ENV_STATE, STATE
from lerobot_like.policies.onnx import agreement, describing, export
from lerobot_like.policies.onnx.runner import ExportedPolicy
from lerobot_like.policies.storage import save_policy
from lerobot_like.serving.predictor import ExportPredictor
from tests.helpers import contents, read_json, refusal, run_apart, run_here, tiny_policy, train_toy
from tests.named_data import JOINTS, noise, write_named

pytestmark = pytest.mark.slow

CAMERA = "observation.images.front"
WRIST = "observation.images.wrist"
REMEMBERED = {
    "env": {"type": "aloha", "render_quality": "fast", "episode_length": None},
    "eval": {"seen_seeds": [[1, 3]]},
}


@pytest.fixture(scope="module", autouse=True)
def without_torchs_trace_log():
    """pytest gives this logger a handler, and torch then describes each symbol and graph for it, which is slow."""
    logger = logging.getLogger("torch.__trace")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [])
        patch.setattr(logger, "addHandler", lambda handler: None)
        yield


def run_graph(folder, inputs):
    """As a robot would, with onnxruntime alone."""
    return onnxruntime.InferenceSession(folder / "policy.onnx").run(["action"], inputs)[0]


def images(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def assert_agrees(policy, folder, inputs):
    stats = policy.normalizer.stats("action")
    expected, actions = policy.predict_action_chunk(inputs).numpy(), run_graph(folder, inputs)
    assert actions.shape == expected.shape and actions.shape[1] == read_json(folder / "policy.json")["chunk_size"]
    assert (np.abs(actions - expected) < 1e-4 * (stats["max"] - stats["min"]).numpy()).all()
    assert len(actions) == 1 or np.abs(actions[0] - actions[1]).max() > 1e-3


def saved(policy, folder):
    save_policy(folder, policy.config, {name: values.contiguous() for name, values in policy.state_dict().items()})
    return folder


@pytest.fixture(scope="module")
def act(tmp_path_factory):
    """A run that renames, selects columns and resizes, with its export in `out`."""
    folder = tmp_path_factory.mktemp("onnx")
    columns = {"joints": 50 * noise(3), "observation.effort": noise(2, 2), "action": 100 + noise(3)}
    data = write_named(folder / "data", columns, {"joints": JOINTS, "action": JOINTS}, {WRIST: ("yuv420p", {})}, 15)
    flags = [f"--rename_map={{joints: {STATE}, {WRIST}: {CAMERA}}}", "--dataset.resize=[16,24]", "--steps=2"]
    flags.append(f'--dataset.columns={{{STATE}: ["{STATE}[grip,pan]", "observation.effort[3]"]}}')
    run = train_toy(data, folder / "run", *flags, "--policy.n_action_steps=5")
    trained = run / "checkpoints/last/pretrained_model/train_config.json"
    trained.write_text(json.dumps(read_json(trained) | REMEMBERED))
    assert run_here("export", "--format=onnx", f"--policy.path={run}", f"--output_dir={run}/out") == 0
    return run


def raw_observation(batch_size, height=32, width=64):
    return {
        "joints": 50 * noise(3, rows=batch_size),
        "observation.effort": noise(2, 2, rows=batch_size),
        WRIST: images(batch_size, 3, height, width),
    }


@pytest.mark.parametrize("sizes", [(1, 16, 24), (2, 480, 640), (5, 7, 9), (2, 37, 24), (2, 16, 5), (2, 1, 1)])
def test_acts_graph_takes_the_raw_observation_at_any_size(act, sizes):
    assert_agrees(load_policy(act), act / "out", raw_observation(*sizes))


def test_the_description_says_how_to_run_it(act):
    description = read_json(act / "out/policy.json")
    assert sorted(path.name for path in (act / "out").iterdir()) == ["policy.json", "policy.onnx"]
    assert description.items() >= {"format_version": 1, "fps": 15, "chunk_size": 8, "n_action_steps": 5}.items()
    assert description["joint_names"] == description["input_names"]["joints"] == JOINTS
    shapes = {key: each["shape"] for key, each in description["inputs"].items()}
    assert shapes == {"joints": [3], "observation.effort": [2, 2], WRIST: [3, 16, 24]}
    session = onnxruntime.InferenceSession(act / "out/policy.onnx")
    assert {each.name: (each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())} == {
        WRIST: ("tensor(uint8)", ["batch", 3, f"{WRIST}.height", f"{WRIST}.width"]),
        "joints": ("tensor(float)", ["batch", 3]),
        "observation.effort": ("tensor(float)", ["batch", 2, 2]),
        "action": ("tensor(float)", ["batch", 8, 3]),
    }
    onnx.checker.check_model(act / "out/policy.onnx", full_check=True)
    assert b"site-packages" not in (act / "out/policy.onnx").read_bytes()


def test_a_served_export_passes_on_its_runs_environment_and_seeds(act):
    assert ExportPredictor(act / "out", 1).remembered == REMEMBERED


def test_the_runner_checks_as_the_policy_does_and_needs_no_torch(act):
    exported, observation = ExportedPolicy(act / "out/policy.onnx"), raw_observation(1)
    single = {key: values[0] for key, values in observation.items()}
    single[WRIST] = single[WRIST].transpose(1, 2, 0) / 255
    np.testing.assert_array_equal(exported.predict_action_chunk(single), run_graph(act / "out", observation)[0])
    with pytest.raises(InputError, match="joints holds a NaN"):
        exported.predict_action_chunk(single | {"joints": [np.nan, 0, 0]})
    with pytest.raises(RunError, match="NaN or infinite action"):
        exported.predict_action_chunk(single | {"observation.effort": np.full(4, 3.4e38)})
    program = "from lerobot_like.policies.onnx.runner import *; import sys; ExportedPolicy(sys.argv[1])"
    run_apart([sys.executable, "-c", f"{program}; assert 'torch' not in sys.modules", act / "out"])


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("policy.onnx", lambda content: content[:999], "cannot load"),
        ("policy.json", lambda content: content.replace(b'"joints"', b'"legs"'), "is not that of policy.onnx"),
        ("policy.json", lambda content: content.replace(b'"vector"', b"7"), "is damaged"),
        ("policy.json", lambda content: content.replace(b'version": 1', b'version": 2'), "Upgrade lerobot_like"),
    ],
)
def test_a_damaged_export_is_refused(act, tmp_path, name, edit, message):
    folder = shutil.copytree(act / "out", tmp_path / "out")
    (folder / name).write_bytes(edit((folder / name).read_bytes()))
    with pytest.raises(InputError, match=message):
        ExportedPolicy(folder)


def test_nothing_is_overwritten_and_a_graph_that_disagrees_is_not_written(act, tmp_path, monkeypatch, capsys):
    before = contents(act / "out")
    flags = "export", "--format=onnx", f"--policy.path={act}"
    assert "already holds" in refusal(capsys, *flags, f"--output_dir={act}/out")
    assert contents(act / "out") == before
    assert "is an ONNX export" in refusal(capsys, "export", f"--policy.path={act}/out")

    monkeypatch.setattr(export, "trace", lambda *_: export.ir.load(act / "out/policy.onnx"))
    policy = load_policy(act)
    policy.model.action_head.bias.data[0] += 10 * agreement.TOLERANCE
    with pytest.raises(RunError, match="nothing was written"):
        export.export_policy(policy, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_weights_beyond_protobufs_limit_get_a_file_of_their_own(act, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "trace", lambda *_: export.ir.load(act / "out/policy.onnx"))
    monkeypatch.setattr(export, "MAX_INLINE_BYTES", 1000)
    export.export_policy(load_policy(act), tmp_path / "out")
    assert (tmp_path / "out/policy.onnx.data").stat().st_size > (tmp_path / "out/policy.onnx").stat().st_size
    assert_agrees(load_policy(act), (tmp_path / "out").rename(tmp_path / "moved"), raw_observation(2))


def test_ddpm_loops_over_one_step_with_a_history_of_cameras(tmp_path):
    settings = {"num_inference_steps": 25, "resize_shape": [16, 20], "crop_ratio": 0.9, "down_dims": [16]}
    policy = tiny_policy("diffusion", {STATE: [3], CAMERA: [3, 16, 24]}, **settings).eval()
    flags = f"--policy.path={saved(policy, tmp_path / 'policy')}", "--policy.compile_model=true"
    assert run_here("export", "--format=onnx", *flags, f"--output_dir={tmp_path}/out") == 0
    history = {STATE: noise(2, 3, rows=4), CAMERA: images(4, 2, 3, 30, 50)}
    assert_agrees(policy, tmp_path / "out", history | {"noise": noise(8, 2, rows=4), "step_noise": noise(24, 8, 2)[:4]})

    onnx.checker.check_model(tmp_path / "out/policy.onnx", full_check=True)
    nodes = onnx.load(tmp_path / "out/policy.onnx").graph.node
    (loop,) = [node for node in nodes if node.op_type == "Loop"]
    assert "Resize" in {node.op_type for node in nodes} - {node.op_type for node in loop.attribute[0].g.node}
    seeds = [5, 6, 7, 8]
    from_seeds = ExportedPolicy(tmp_path / "out").predict_action_chunk(history, seeds=seeds)
    np.testing.assert_allclose(from_seeds, policy.predict_action_chunk(history, seeds=seeds), atol=2e-4)


def test_a_spatiogram_is_computed_in_the_graph(tmp_path):
    settings = {"vision_backbone": "spatiogram", "normalization_mapping": {"VISUAL": "IDENTITY"}}
    policy = tiny_policy("flow", {STATE: [2], CAMERA: [3, 16, 24]}, **settings).eval()
    export.export_policy(policy, tmp_path)
    inputs = {STATE: noise(2, 2, rows=3), CAMERA: images(3, 2, 3, 16, 24), "noise": noise(8, 2, rows=3)}
    assert_agrees(policy, tmp_path, inputs)


def test_flow_takes_a_tasks_embedding_and_gives_absolute_actions(tmp_path, monkeypatch):
    sentences, embeddings = ["open the drawer", "close it", "wave"], noise(6, rows=3)
    language = {"name": "any/encoder", "location": "any/encoder@0", "digest": "0" * 16, "dim": 6}
    settings = {"denoiser": "transformer", "num_layers": 1, "vision_backbone": "spatial_softmax"}
    settings |= {"use_relative_actions": True, "language_encoder": "any/encoder", "language": language}
    settings |= {"fourier_bands": 2, "use_point_offsets": True, "normalize_each_step": True, "noise_scale": 0.5}
    settings |= {"camera_history": False, "action_stride": 2, "n_action_steps": 2}
    policy = tiny_policy("flow", {STATE: [2], ENV_STATE: [4], CAMERA: [3, 16, 24]}, **settings).eval()
    conditioning = policy.task_conditioning
    policy.config.language = conditioning.add_tasks(sentences, embeddings, conditioning.whitening_with(embeddings))
    export.export_policy(policy, tmp_path)

    tasks = read_json(tmp_path / "policy.json")["tasks"]
    inputs = {STATE: 9 * noise(2, 2, rows=3), ENV_STATE: noise(2, 4, rows=3), CAMERA: images(3, 2, 3, 16, 24)}
    inputs |= {"noise": noise(8, 2, rows=3)}
    assert_agrees(policy, tmp_path, inputs | {"task_embedding": np.float32([tasks[text] for text in sentences])})
    exported, told = ExportedPolicy(tmp_path), inputs | {"task": sentences}
    np.testing.assert_allclose(exported.predict_action_chunk(told), policy.predict_action_chunk(told), atol=2e-4)
    gaps = exported.predict_action_chunk(told) - exported.predict_action_chunk(inputs | {"task": "Close  it"})
    assert (np.abs(gaps).max((1, 2)) > 1e-3).tolist() == [True, False, True]
    with pytest.raises(InputError, match="no 'task'"):
        exported.predict_action_chunk(inputs)

    monkeypatch.setattr(describing, "MAX_TASK_NUMBERS", 13)
    description = describing.describe(policy)
    assert list(description.tasks) == sentences[:2] and not description.language_encoder.snap_to_known_task
    path = tmp_path / "policy.json"
    path.write_text(json.dumps(read_json(path) | {"tasks": {"wave": [1.0]}}))
    with pytest.raises(InputError, match="needs 6 finite numbers"):
        ExportedPolicy(tmp_path)


def test_a_checkpoint_that_lerobot_trained_gives_lerobots_actions(shared_data, tmp_path):
    with tarfile.open(shared_data / "checkpoints/act-pixels-0.7.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "act-pixels-0.7.1"
    assert run_here("export", "--format=onnx", f"--policy.path={folder}", f"--output_dir={tmp_path}/out") == 0
    case, description = load_file(folder / "case.safetensors"), read_json(tmp_path / "out/policy.json")
    actions = run_graph(tmp_path / "out", {key: case[key][0].numpy() for key in description["inputs"]})
    n_steps = min(description["n_action_steps"], len(case["action"]))
    np.testing.assert_allclose(actions[:, :n_steps], case["action"][:n_steps].transpose(0, 1), rtol=0, atol=1e-4)


def test_tdmpcs_planner_is_refused_and_its_policy_head_exported(tmp_path, capsys):
    path = saved(tiny_policy("tdmpc", {STATE: [3]}), tmp_path / "policy")
    flags = "export", "--format=onnx", f"--policy.path={path}", f"--output_dir={tmp_path}/out"
    assert "--policy.use_mpc=false" in refusal(capsys, *flags)
    assert run_here(*flags, "--policy.use_mpc=false") == 0
    policy = load_policy(path)
    policy.config.use_mpc = False
    assert_agrees(policy, tmp_path / "out", {STATE: noise(3)})
    assert read_json(tmp_path / "out/policy.json")["n_action_repeats"] == 2
