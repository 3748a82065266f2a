import importlib

import pytest

import jobs
from jobs.testing import Harness


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness
    importlib.import_module("jobs.app.runtime").reset()


@pytest.fixture
def seen():
    return []


@pytest.fixture
def echo(harness, seen):
    @jobs.actor(max_retries=0)
    def echo(value):
        seen.append(value)
        if value == "bad":
            raise ValueError("bad")
        return value

    return echo
