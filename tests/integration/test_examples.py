import re
import sys

import pytest

from tests.helpers import REPOSITORY, read_json, run_apart, toy_flags

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]


def losses(*arguments, **variables):
    printed = run_apart(arguments, CUDA_VISIBLE_DEVICES="", **variables).stdout
    return [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


@pytest.fixture(scope="module")
def alone():
    first, _, last = found = losses(sys.executable, "examples/own_loop.py")
    assert last < first / 2
    return found


def test_a_loop_of_ones_own_on_a_sharded_backend(alone):
    assert losses(*TORCHRUN, "examples/own_loop.py", "fsdp") == pytest.approx(alone, rel=1e-3)


@pytest.mark.xla
def test_a_loop_of_ones_own_on_xla(alone):
    on_xla = losses(sys.executable, "examples/own_loop.py", "xla", PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4")
    assert on_xla == pytest.approx(alone, rel=1e-3)


def test_devices_alone():
    assert re.fullmatch(
        r"pi is about 3.14\d\d\n", run_apart([*TORCHRUN, "examples/devices_only.py"], CUDA_VISIBLE_DEVICES="").stdout
    )


@pytest.mark.parametrize(
    ("backend", "precision", "options"),
    [("fsdp", "bf16", {"activation_checkpointing": True}), ("deepspeed", "fp32", {"zero_stage": 3, "offload": True})],
)
def test_accelerates_config_files_are_honoured(toy_data, tmp_path, backend, precision, options):
    launch = [sys.executable, "-m", "accelerate.commands.launch", f"--config_file=examples/accelerate/{backend}.yaml"]
    run_apart(
        [
            *launch,
            "--main_process_port=29571",
            "-m",
            "lerobot_like.scripts.train",
            *toy_flags(toy_data, tmp_path, "--steps=2"),
        ]
    )
    info = read_json(tmp_path / "run.json")
    assert (info["backend"], info["world_size"], info["precision"]) == (backend, 2, precision)
    assert options.items() <= info["backend_options"].items()


def test_training_and_evaluating_from_python(tmp_path):
    printed = run_apart([sys.executable, REPOSITORY / "examples/from_python.py", "3"], cwd=tmp_path).stdout
    returns = [float(number) for number in re.findall(r"^(?:average|by hand:) return (\S+)$", printed, re.MULTILINE)]
    assert len(returns) == 2 and all(-2000 < each < 0 for each in returns)


def test_training_on_ones_own_data_and_exporting(toy_data, tmp_path):
    small = ["--steps=1", "--size", "32", "32", "--backbone_weights=null"]
    run_apart([sys.executable, REPOSITORY / "examples/own_robot.py", toy_data, *small], cwd=tmp_path)
    assert read_json(tmp_path / "outputs/own_robot_for_lerobot/config.json")["type"] == "act"
    assert "held-out episode 3" in (tmp_path / "outputs/own_robot/report.html").read_text()
