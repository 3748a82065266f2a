"""`jobsctl status`, and the statistics behind it."""

import json
import signal

import pytest

import jobs
from jobs import inspection
from jobs.backends.rabbitmq.names import slot_of
from support import wait_until

TASKS = """
    import time, jobs, ledger

    @jobs.actor(queue_name="mail")
    def mail(good: bool = True):
        if not good:
            raise jobs.Reject("No such user")

    @jobs.actor(queue_name="video")
    def encode():
        jobs.current().progress(0.5, "halfway")
        time.sleep(3600)

    @jobs.actor(queue_name="book", order_by="{account}")
    def post(account: str):
        pass
"""
HOT = slot_of("whale") % 8


def look(name):
    return inspection.snapshot([name]).queues[0]


@pytest.fixture(scope="module")
def shop(module_app):
    """Five mails done, one dead and one delayed; one video running; and an ordered queue with no worker."""
    module_app.write(TASKS)
    tasks = module_app.load()
    module_app.worker("--threads", "3", "--queues", "mail,video")
    with jobs.bulk():
        for good in (True, True, True, True, True, False):
            tasks.mail.send(good)
        tasks.mail.with_options(delay="1h").send()
        tasks.encode.send()
        for _ in range(40):
            tasks.post.send("whale")
    wait_until(lambda: look("mail").finished == 6 and look("video").running == 1)
    wait_until(lambda: [job.progress for each in inspection.workers() for job in each.jobs] == [0.5])
    return module_app


def test_json_has_the_queues_the_delayed_jobs_and_the_workers(shop):
    status = json.loads(shop.cli("status", "--json", check=True).stdout)
    counts = {each["name"]: (each["ready"], each["running"], each["dead"]) for each in status["queues"]}
    assert counts == {"book": (40, 0, 0), "mail": (0, 0, 1), "video": (0, 1, 0)}
    assert status["queues"][0]["hot_partitions"] == [HOT]
    assert status["queues"][1]["outcomes"] == {"done": 5, "retried": 0, "deferred": 0, "dead": 1}
    assert status["delayed"] == 1
    [worker] = status["workers"]
    assert (worker["busy"], worker["threads"], sorted(worker["queues"])) == (1, 3, ["mail", "video"])
    assert [(job["actor"], job["note"]) for job in worker["jobs"]] == [("encode", "halfway")]


def test_the_table_shows_the_same(shop):
    text = shop.cli("status", check=True).stdout
    rows = {line.split()[0]: line for line in text.splitlines() if line.strip()}
    assert [rows[name].split()[1:4] for name in ("book", "mail", "video")] == [
        ["40", "0", "0"],
        ["0", "0", "1"],
        ["0", "1", "0"],
    ]
    assert f"no worker, 8 partitions, hot partition {HOT} (40 ready)" in rows["book"]
    assert "Delayed jobs: 1" in text
    assert " 1/3 " in text


def test_the_doctor_names_the_hot_partition(shop):
    assert f"book has a hot partition: number {HOT} holds 40 of its 40" in shop.cli("doctor").stdout


def test_the_wait_of_a_queue_without_workers_grows(shop):
    first = wait_until(lambda: look("book").wait)
    wait_until(lambda: look("book").wait > first)
    assert wait_until(lambda: look("book").delivered_rate is not None)
    assert look("book").delivered_rate == 0


def test_the_last_hour_is_kept_for_each_actor(shop):
    [mail] = inspection.actors("mail")
    assert (mail.actor, mail.period.done, mail.period.dead, mail.period.run.count) == ("mail", 5, 1, 6)
    assert sum(period.done for period in inspection.history("mail")) == 5


def test_without_redis_what_it_knows_is_unknown_and_not_zero(shop, proxy):
    down = proxy(shop.redis_url)
    down.refuse()
    text = shop.cli("status", env={"JOBS_REDIS_URL": down.url}, check=True).stdout
    assert ["book", "40", "?", "0"] in [line.split()[:4] for line in text.splitlines()]
    assert "Workers, and figures shown as ?, are unknown. Redis at" in text


@pytest.mark.slow
def test_watching_outlasts_an_outage_and_ends_at_ctrl_c(shop, proxy):
    way = proxy(shop.broker_url)
    env = {"JOBS_BROKER_URL": way.url, "JOBS_SEND_TIMEOUT": "3s"}
    watch = shop.start_cli("status", "--watch", "--json", env=env)
    watch.wait_for_log('"queues"')
    way.refuse()
    watch.wait_for_log('{"error": "RabbitMQ')
    assert shop.cli("status", env=env).returncode == 1
    seen = watch.log.count('"delayed"')
    way.resume()
    watch.wait_for_log('"delayed"', seen + 1)
    watch.signal(signal.SIGINT)
    assert watch.wait() == 0


@pytest.mark.slow
def test_rates_follow_the_traffic(shop):
    mail = shop.load().mail

    def moving():
        mail.send(False)
        status = look("mail")
        return status.produced_rate and status.delivered_rate and status.error_rate

    wait_until(moving, interval=0.1)
    wait_until(lambda: look("mail").delivered_rate == look("mail").produced_rate == 0, 60, interval=0.5)
