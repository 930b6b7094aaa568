import os
import re
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, logged, read_json, run_apart


def test_the_tutorial_runs_as_written_and_every_launcher_gives_the_same_losses(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for block in re.findall(r"```bash\n(.*?)```", (REPOSITORY / "examples/multi_gpu.md").read_text(), re.DOTALL):
        run_apart(["bash", "-ec", block], cwd=tmp_path, PATH=path, CUDA_VISIBLE_DEVICES="")

    runs = tmp_path / "outputs/tutorial"
    expected = dict(logged(runs / "one", "loss")[:4])
    for name, world_size in {"two": 2, "torchrun": 2, "accelerate": 2, "micro": 1}.items():
        assert read_json(runs / name / "run.json")["world_size"] == world_size
        assert dict(logged(runs / name, "loss")) == pytest.approx(expected, rel=1e-4)
    assert read_json(runs / "score/eval_info.json")["overall"]["n_episodes"] == 4
