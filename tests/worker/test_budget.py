"""A process holds only so many bytes, however wide its windows were when large jobs came."""

import psutil
import pytest

import jobs
from support import wait_until

TASKS = """
import os, time
import jobs, ledger

def work(key, number, text=""):
    while text and not os.path.exists("open"):
        time.sleep(0.02)
    ledger.record("large" if text else "small", key=key, number=number)

plain = [jobs.actor(work, actor_name=f"plain{n}", queue_name=f"plain{n}") for n in range(4)]
ordered = [jobs.actor(work, actor_name="ordered", queue_name="ordered", order_by="{key}")]
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "ordered"])
def test_large_jobs_behind_small_ones_do_not_fill_the_memory(app, kind):
    app.write(TASKS)
    actors = getattr(app.load(), kind)
    worker = app.worker("--threads", "2")
    process, sizes = psutil.Process(worker.children()[0].pid), []
    with jobs.bulk():
        for number in range(2_000):
            actors[number % len(actors)].send(number % 16, number)
    app.wait_for("small", 2_000)
    for number in range(400):
        actors[number % len(actors)].send(number % 16, number, "x" * 2**20)
        sizes.append(process.memory_info().rss)
    (app.directory / "open").touch()
    wait_until(lambda: sizes.append(process.memory_info().rss) or len(app.records("large")) >= 400, 90)
    assert max(sizes) < 450 * 2**20
    for key in range(16):
        numbers = [each["number"] for each in app.records("large", key=key)]
        assert (numbers if kind == "ordered" else sorted(numbers)) == list(range(key, 400, 16))
