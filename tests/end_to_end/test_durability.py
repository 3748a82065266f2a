"""No accepted job is lost, whatever is killed, and delayed jobs cost a worker nothing."""

import threading
import time
from contextlib import suppress

import pytest

import jobs
from support import wait_until

TASKS = """
import time
import jobs, ledger

@jobs.actor(min_backoff="300ms", max_backoff="1s", max_retries=None)
def work(number: int):
    if number % 10 == 3 and jobs.current().attempt < 3:
        raise jobs.Retry()
    time.sleep(0.002)
    ledger.record("done", number=number)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_killing_workers_and_the_broker_loses_none_of_twenty_thousand_jobs(make_app, own_rabbitmq, redis_url):
    app = make_app(own_rabbitmq.url, redis_url)
    app.write(TASKS)
    work = app.load(send_timeout="2s").work
    workers = [app.worker(), app.worker()]
    accepted, allowance = set(), threading.Semaphore(0)

    def send(numbers):
        for number in numbers:
            allowance.acquire()
            while number not in accepted:
                with suppress(jobs.BrokerUnavailable, jobs.SendTimeout):
                    work.with_options(delay="2s" if number % 10 == 7 else None).send(number)
                    accepted.add(number)

    for first in range(16):
        threading.Thread(target=send, args=[range(first, 20_000, 16)], daemon=True).start()
    allowance.release(1_000)
    for round in range(1, 8):  # The senders always have 1,000 to go when something is killed.
        allowance.release(2_500)
        wait_until(lambda: len(accepted) >= round * 2_500, 90)  # noqa: B023
        if round % 2:
            workers.pop(0).kill()
            workers.append(app.worker(wait=False))
        else:
            own_rabbitmq.kill()
            own_rabbitmq.start()
    allowance.release(1_500)
    wait_until(lambda: len(accepted) == 20_000, 90)

    def missing():
        return accepted - {record["number"] for record in app.records("done")}

    def whereabouts():
        queues = own_rabbitmq.ctl("list_queues", "name", "messages").splitlines()
        return f"lost: {sorted(missing())[:20]}, with {[each for each in queues if each.split()[-1] != '0']}"

    wait_until(lambda: not missing(), 220, whereabouts, interval=0.5)
    assert app.depth("default:dead") == 0


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "total", [pytest.param(30_000, marks=pytest.mark.slow), pytest.param(100_000, marks=pytest.mark.long)]
)
def test_many_delayed_jobs_hold_up_nothing_and_take_no_worker_memory(app, total):
    app.write(TASKS)
    work = app.load(send_timeout="60s").work
    (process,) = app.worker().children()
    idle = process.memory_info().rss
    with jobs.bulk():
        later = work.with_options(delay="1h")
        for _ in range(total):
            later.send(0)
    sent = time.time()
    work.with_options(delay="1s").send(1)
    (record,) = app.wait_for("done")
    print(f"The one-second job ran after {record['time'] - sent:.3f} s.")
    assert (record["number"], record["time"] >= sent + 1) == (1, True)
    assert process.memory_info().rss - idle < 10 * 2**20
