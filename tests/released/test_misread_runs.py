"""New readings of data are for new runs. One that the release began goes on as it was, with a warning."""

import tarfile

import pytest

from tests.helpers import read_json, run_here
from tests.released.misread_runs import ARCHIVE, DEPTH, RUNS, first_action, losses

WARNINGS = {
    "depth": f"{DEPTH} in {{}}/with-depth is a depth map",
    "joints": "joining them by position",
    "quantiles": "never moves action[1]",
    "renamed": "using only action.hand",
    "matrix": "observation.state in {}/hdf5 has shape (2, 7), and is left out",
}


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_it_acts_and_resumes_as_before_with_a_warning(tmp_path, capsys, name):
    expected = read_json("expected.json")[name]
    assert first_action(name) == pytest.approx(expected["action_at_step_2"], abs=1e-4)
    for steps in 3, 4:  # The second time, from a checkpoint of today's.
        capsys.readouterr()
        flags = f"--output_dir={name}", f"--dataset.root={RUNS[name][0]}", f"--steps={steps}"
        assert run_here("train", "--resume=true", *flags) == 0
        assert WARNINGS[name].format(tmp_path) in capsys.readouterr().err
    assert losses(name) == pytest.approx(expected["losses"], rel=1e-4)


def test_a_new_run_from_its_weights_gets_the_new_reading():
    assert first_action("quantiles")[1] == 0
    assert run_here("train", "--policy.path=quantiles", "--dataset.root=trigger", "--steps=1", "--output_dir=a") == 0
    assert first_action("a")[1] != 0
