import pytest

from jobs.app import runtime
from jobs.testing import Harness


@pytest.fixture
def harness():
    runtime.reset()
    with Harness() as harness:
        yield harness
    runtime.reset()
