import fcntl
import os

import pytest

from tests.helpers import run_here
from tests.integration.conformance import UNEVEN, flags_of, online_flags


@pytest.fixture(scope="session")
def reference(toy_data, tmp_path_factory):
    """Return a function that gives a conformance case's run on one CPU process. The recipe may also be "online".

    Each run is trained once in a session, by whichever xdist worker needs it first. Tests must not write to it.
    """
    session_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_folder = session_folder.parent

    def reference(policy, recipe, uneven=False):
        run = session_folder / f"reference-{policy}-{recipe}-{'uneven' if uneven else 'even'}"
        with run.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not run.with_suffix(".done").exists():
                flags = online_flags(run) if recipe == "online" else flags_of(toy_data, run, policy, recipe)
                assert run_here("train", *flags, *(UNEVEN if uneven else [])) == 0
                run.with_suffix(".done").touch()
        return run

    return reference
