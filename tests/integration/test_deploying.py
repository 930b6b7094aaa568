"""The deployment guide, as written."""

import re
import shlex
from pathlib import Path

from tests.helpers import REPOSITORY, read_json, run_here
from tests.integration.test_tutorial import blocks, run_blocks

END_THE_SERVER = "trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n"  # Also if a command fails.


def test_the_guide_goes_from_recording_to_a_robot_that_a_served_export_drives(tmp_path, monkeypatch):
    monkeypatch.setenv("LEROBOT_LIKE_API_KEY", "secret")
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY / "examples")
    before, serve, after = "".join(blocks("docs/deploying.md", "bash")).partition("lerobot-like serve")
    for line in before.replace("\\\n", "").splitlines():  # In this process, which saves importing torch for each.
        assert run_here(*shlex.split(line.removeprefix("lerobot-like "))) == 0
    assert read_json("outputs/deploy/offline/eval_info.json")["offline"]["selection"] == "held_out"

    Path("examples").unlink()
    (done,) = run_blocks([END_THE_SERVER + serve + after], tmp_path)
    rate, n_late = re.search(r"100 steps at (\S+) Hz, of 50; (\d+) with no action", done.stdout).groups()
    assert float(rate) <= 50 and int(n_late) < 100  # A busy machine may be slower, and its server late.
    assert "the server's exit status: 143" in done.stdout
    assert "--limits.max_change held back" in done.stderr and "action limits have acted" in done.stderr
    assert "Traceback" not in done.stderr and "error" not in done.stderr
