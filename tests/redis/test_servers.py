"""Every use of Redis, on a cluster, behind Sentinel, on Valkey, over TLS and with the least rights."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from redis.crc import key_slot

import jobs
from jobs import inspection
from jobs.app.settings import read_settings
from jobs.dev.process import HOST, free_port
from jobs.dev.servers import Redis
from jobs.redis.store import Store
from support import wait_until
from support.redis_groups import ask, await_replica, cluster, sentinels
from support.tls import make_tls

TASKS = """
import time
import jobs, ledger

jobs.queue("ordered", partitions=2)
jobs.queue("bounded", max_length=100, send_rate="1000/s")

@jobs.actor
def plain(n):
    ledger.record("plain", n=n)

@jobs.actor(idempotency_key="{n}", idempotency_lease="5s", concurrency=2, rate_limit="50/s")
def guarded(n):
    began = time.time()
    time.sleep(0.05)
    ledger.record("guarded", n=n, began=began)

@jobs.actor(unique="{n}", queue_name="bounded")
def single(n):
    ledger.record("single", n=n)

@jobs.actor(breaker=jobs.Breaker(failures=1, cooldown="1h"), max_retries=0)
def broken():
    raise OSError("down")

@jobs.actor(track=True, store_results=True)
def double(n):
    return 2 * n

@jobs.actor
def total(report: jobs.FanOutReport):
    ledger.record("total", results=report.results())

@jobs.actor(queue_name="ordered", order_by="{key}", min_backoff=100, max_backoff=100)
def ordered(key, n):
    if n == 0 and jobs.current().attempt == 1:
        raise OSError("once")
    ledger.record("ordered", n=n)

@jobs.actor(cron="* * * * * *")
def tick():
    ledger.record("tick")
"""
PAGE = Path(__file__).parents[2] / "docs/redis.md"


@pytest.fixture
def start(app):
    def started(url, **env):
        app.env |= {"JOBS_REDIS_URL": url, **env}
        app.write(TASKS)
        return app.load()

    return started


def finished(actor):
    return sum(each.period.done for each in inspection.actors() if each.actor == actor)


def use_everything(app, tasks):
    assert tasks.single.send(1).message_id == tasks.single.send(1).message_id
    assert app.cli("purge", "bounded", "--yes").returncode == 0
    tasks.single.send(1)
    cancelled = tasks.double.send(0)
    jobs.cancel(cancelled.message_id)
    jobs.pause("bounded")
    worker = app.worker()

    for n in [*range(6), *range(6)]:
        tasks.guarded.send(n)
    for n in range(3):
        tasks.ordered.send("key", n)
    tasks.broken.send()
    jobs.fan_out([tasks.double.message(n) for n in (1, 2)], then=tasks.total.message())
    message = tasks.double.send(21)

    assert message.get_result(block=True, timeout=30_000) == 42
    assert list(jobs.gather([tasks.double.message(4)], timeout="30s")) == [8]
    assert app.wait_for("total")[0]["results"] == [2, 4]
    assert [each["n"] for each in app.wait_for("ordered", 3)] == [0, 1, 2]
    wait_until(lambda: jobs.lookup(message.message_id).state == "done")
    wait_until(lambda: jobs.lookup(cancelled.message_id).state == "cancelled")
    wait_until(lambda: finished("guarded") == 12, interval=0.2)
    assert_guards_held(app, 6)
    assert app.records("single") == []
    jobs.resume("bounded")
    app.wait_for("single")
    app.wait_for("tick")
    assert len(inspection.workers()) == 1
    codes = {finding["code"] for finding in json.loads(app.cli("doctor", "--json").stdout)}
    assert "breaker" in codes and "redis" not in codes
    assert worker.stop() == 0
    assert "Redis" not in worker.log and "Unexpected" not in worker.log
    return codes


def assert_guards_held(app, count):
    runs = app.records("guarded")
    assert sorted(run["n"] for run in runs) == list(range(count))
    assert max(sum(other["began"] <= run["began"] < other["time"] for other in runs) for run in runs) <= 2


def limit_rights(server, pattern):
    command = re.search(r"ACL SETUSER .+", PAGE.read_text())[0]
    ask(server, *command.replace("~jobs:*", pattern).split())


@pytest.mark.slow
@pytest.mark.parametrize("package", ["", "valkey-server=9.1.0"], ids=["redis", "valkey"])
def test_everything_works_with_the_documented_rights(app, start, tmp_path, package):
    with Redis(tmp_path, package=package) as server:
        limit_rights(server, "~test:*")
        assert "redis_unchecked" in use_everything(app, start(server.url.replace("//", "//jobs:password@")))
        denied = {entry[entry.index("object") + 1] for entry in ask(server, "ACL", "LOG", 100)}
        assert {name for name in denied if not name.startswith("client")} == {"info"}
        assert not package or "valkey_version" in ask(server, "INFO")


@pytest.mark.slow
def test_everything_works_on_a_cluster(app, start, tmp_path):
    with cluster(tmp_path, "test") as group:
        for node in (group.primary, group.replica, *group.others):
            limit_rights(node, "~{test}:*")
        use_everything(app, start(group.url.replace("//", "//jobs:password@")))

        with closing(Store(group.others[0].url, "test")) as store:
            for keys in (["{test}:a"], ["a", "b"]):
                with pytest.raises(jobs.RedisUnavailable, match=r"must start with redis\+cluster://"):
                    store.run("return 1", keys)


def move_slot(source, target, others, meanwhile):
    slot = key_slot(b"test")
    source_id, target_id = (ask(node, "CLUSTER", "MYID") for node in (source, target))

    def migrate(count):
        keys = ask(source, "CLUSTER", "GETKEYSINSLOT", slot, count)
        return keys and ask(source, "MIGRATE", HOST, target.port, "", 0, 30_000, "KEYS", *keys)

    ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    for count in (5, 10_000):
        meanwhile()
        migrate(count)
    while migrate(10_000):
        pass
    for node in (target, *others):
        ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("event", ["sentinel failover", "cluster failover", "slot move"])
def test_guards_hold_and_jobs_resume_when_the_primary_changes(app, start, tmp_path, event):
    with sentinels(tmp_path) if event.startswith("sentinel") else cluster(tmp_path, "test") as group:
        tasks = start(group.url)
        worker = app.worker()
        for n in range(10):
            tasks.guarded.send(n)
        wait_until(lambda: finished("guarded") == 10, interval=0.2)
        await_replica(group.primary, group.replica)
        numbers = iter(range(10, 40))

        def send_ten():
            for _ in range(10):
                tasks.guarded.send(next(numbers))

        if event == "slot move":

            def meanwhile():
                send_ten()
                worker.wait_for_log("guarded jobs wait")

            send_ten()
            move_slot(group.primary, group.others[1], group.others[:1], meanwhile)
        else:
            send_ten()
            app.wait_for("guarded", 12)
            group.primary.kill()
            if event.startswith("sentinel"):
                group.others[0].kill()
            send_ten()
            send_ten()
        for n in range(10):
            tasks.guarded.send(n)
        message = tasks.double.send(21)

        worker.wait_for_log("Redis is back.", timeout=120)
        app.wait_for("guarded", 40, timeout=90)
        wait_until(lambda: finished("guarded") == 50, 60, interval=0.2)
        assert_guards_held(app, 40)
        assert message.get_result(block=True, timeout=30_000) == 42
        assert "Unexpected" not in worker.log and "Traceback" not in worker.log


def test_three_settings_connect_over_tls_and_a_wrong_name_is_refused(tmp_path):
    tls, port = make_tls(tmp_path), free_port()
    config = [f"tls-port {port}", f"tls-ca-cert-file {tls.ca}", f"tls-cert-file {tls.certificate}"]
    config += [f"tls-key-file {tls.key}", "tls-auth-clients yes"]
    files = {"redis_ca_file": tls.ca, "redis_cert_file": tls.certificate, "redis_key_file": tls.key}

    def echo(url, **settings):
        with closing(Store(read_settings({"redis_url": url, **settings}).redis_url, "test")) as store:
            return store.run("return 'hello'", [])

    with Redis(tmp_path / "redis", config=config):
        assert echo(f"rediss://{HOST}:{port}/1?client_name=shop", **files) == "hello"
        assert echo(f"rediss+cluster://{HOST}:{port}", **files) == "hello"
        assert echo(f"rediss://127.1:{port}?ssl_cert_reqs=none", **files) == "hello"
        with pytest.raises(jobs.RedisUnavailable, match="not valid for '127.1'"):
            echo(f"rediss://127.1:{port}", **files)
        with pytest.raises(jobs.RedisUnavailable, match="certificate verify failed"):
            echo(f"rediss://{HOST}:{port}")
        with pytest.raises(jobs.RedisUnavailable):
            echo(f"rediss://{HOST}:{port}", redis_ca_file=tls.ca)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"redis_url": "redis+sentinel://:secret@a,b"}, "must name the primary"),
        ({"redis_url": "redis+sentinel://:secret@a,b/main/one"}, "must name the primary"),
        ({"redis_url": "redis+cluster://:secret@a,b/2"}, "only number 0"),
        ({"redis_url": "redis+cluster://:secret/x@a,b"}, "Percent-encode"),
        ({"redis_url": "redis+cluster://:secret@a,,b"}, "cannot be read"),
        ({"redis_url": "redis://:secret@a", "redis_ca_file": __file__}, "rediss://"),
        ({"redis_url": "rediss://a", "redis_ca_file": "no-such.pem"}, "JOBS_REDIS_CA_FILE"),
        ({"redis_url": "rediss://a", "redis_key_file": __file__}, "needs redis_cert_file"),
    ],
)
def test_a_bad_setting_is_refused_with_advice(settings, advice):
    with pytest.raises(jobs.ConfigError, match=advice) as raised:
        read_settings(settings)
    assert "secret" not in str(raised.value)


def test_only_a_cluster_changes_the_keys():
    urls = ["redis://a", "redis+sentinel://a,[::1]:7/main", "REDIS+cluster://[::1]:7, [::1]:8/"]
    stores = [Store(read_settings({"redis_url": url}).redis_url, "shop") for url in urls]
    assert [store.key("paused") for store in stores] == ["shop:paused", "shop:paused", "{shop}:paused"]


@pytest.mark.parametrize("rights", ["-time", "-evalsha", "resetkeys"])
def test_a_missing_right_is_an_outage_that_names_it(own_redis, rights):
    ask(own_redis, "ACL", "SETUSER", "default", rights)
    named = pytest.raises(
        jobs.RedisUnavailable, match="run this command|'time' command|'evalsha' command|access.* key"
    )
    with closing(Store(own_redis.url, "test")) as store, named:
        store.run("return redis.call('TIME')", [store.key("a")])


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["hung", "full"])
def test_an_outage_is_logged_once_and_named_by_status_and_doctor(app, start, own_redis, proxy, trouble):
    link = proxy(own_redis.url)
    tasks = start(link.url)
    worker = app.worker()
    wait_until(inspection.workers)
    if trouble == "hung":
        link.stall()
    else:
        ask(own_redis, "CONFIG", "SET", "maxmemory", 1)
        ask(own_redis, "DEL", "test:workers")  # As after ten seconds without a heartbeat.
    worker.wait_for_log("guarded jobs wait")
    tasks.guarded.send(0)
    tasks.plain.send(0)
    app.wait_for("plain")

    status, doctor = app.cli("status").stdout, app.cli("doctor").stdout
    for output in (status, doctor):
        assert "is unavailable" in " ".join(output.split()) and "Redis at" in " ".join(output.split())
        assert not re.search("no worker|no heartbeat", output, re.IGNORECASE)
    assert app.records("guarded") == []

    link.resume()
    ask(own_redis, "CONFIG", "SET", "maxmemory", 0)
    worker.wait_for_log("Redis is back.")
    app.wait_for("guarded", timeout=60)
    assert [worker.log.count(text) for text in ("WARNING", "ERROR", "Redis is back.")] == [1, 0, 1]
