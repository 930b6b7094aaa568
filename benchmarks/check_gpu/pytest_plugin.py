"""A pytest plug-in that writes each outcome at once, so that a session that is killed loses none."""

import json
from pathlib import Path

_MAX_MESSAGE_CHARACTERS = 4000


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="A file to append each test's outcome to, as JSON lines.")


def pytest_configure(config):
    config.pluginmanager.register(OutcomeWriter(config.getoption("--outcomes")))


class OutcomeWriter:
    def __init__(self, path):
        self._path = path

    def pytest_runtest_logreport(self, report):
        if report.when != "call" and report.passed:
            return
        message = report.longrepr[-1] if report.skipped else report.longreprtext[-_MAX_MESSAGE_CHARACTERS:]
        row = {"test": report.nodeid.partition("::")[2], "outcome": report.outcome, "message": message}
        with self._path.open("a") as file:
            print(json.dumps(row), file=file)
