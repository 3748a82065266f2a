import importlib

import pytest

from jobs.testing import Harness


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness
    importlib.import_module("jobs.app.runtime").reset()
