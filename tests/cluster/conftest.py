import os

import pytest


@pytest.fixture(scope="package", autouse=True)
def isolated():
    if os.environ.get("ISOLATED") != "true":
        pytest.fail("these tests change the host's name and network, so run them only through `make test-cluster`")
