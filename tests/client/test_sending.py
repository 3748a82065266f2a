"""Sending through forks, threads, idle connections, odd URLs and a broker that is down or in alarm."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, urlsplit

import pytest

import jobs
from jobs.backends.outgoing import OutgoingJob
from jobs.dev.process import free_port
from jobs.dev.servers import RabbitMQ
from support import wait_until
from support.cleaning import management
from support.tls import make_tls

TASKS = """
import jobs, ledger

@jobs.actor
def note(tag=""):
    ledger.record("ran", tag=tag)
"""


@pytest.fixture(autouse=True)
def written(app):
    app.write(TASKS)


@pytest.mark.slow
def test_a_delayed_job_waits_in_its_queue_for_the_first_worker(app):
    app.load().note.with_options(delay="100ms").send()
    wait_until(lambda: app.depth() == 1)
    app.worker()
    app.wait_for("ran")


@pytest.mark.slow
def test_a_job_that_is_already_due_is_stored_once_beside_new_delay_queues(make_app, broker_url, redis_url):
    """As is a retry after a millisecond, in the first second of a namespace's first worker."""
    app = make_app(broker_url, redis_url, "unborn")
    app.write(TASKS)
    broker = app.load().note.broker
    broker.backend.declare([queue := broker.queues["default"]])
    assert broker.backend.store([OutgoingJob.of(queue, b"{}", {}, due=1.0)], 30) == [None]
    assert app.depth() == 1


def test_many_threads_share_one_connection(app, proxy):
    way = proxy(app.broker_url)
    note = app.load(broker_url=way.url).note
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(note.send, range(400)))
    assert app.depth() == 400
    assert way.accepted == 1


def test_forked_children_and_their_parent_all_send(app):
    app.run("""
        import os, tasks
        tasks.note.send()
        children = []
        for _ in range(4):
            if (pid := os.fork()) == 0:
                break
            children.append(pid)
        for _ in range(100):
            tasks.note.send()
        if pid:
            assert [os.waitpid(child, 0)[1] for child in children] == [0] * 4
    """)
    assert app.depth() == 501


@pytest.mark.slow
@pytest.mark.parametrize("dropped", [False, True])
def test_an_idle_connection_serves_the_next_send(app, proxy, caplog, dropped):
    way = proxy(app.broker_url)
    note = app.load(broker_url=f"{way.url}?heartbeat=2").note
    note.send()
    if dropped:
        way.drop()
    time.sleep(10)  # The idle time is the input.
    note.send()
    assert app.depth() == 2
    assert way.accepted == 1 + dropped
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_send_survives_a_cut_or_silently_dropped_connection(app, proxy):
    way = proxy(app.broker_url)
    note = app.load(broker_url=way.url).note
    for fault in (way.cut, way.drop):
        note.send()
        fault()
    note.send()
    assert app.depth() == 3


def test_the_next_node_is_tried(app, proxy):
    first, second = proxy(app.broker_url), proxy(app.broker_url)
    note = app.load(broker_url=f"{first.url}, {second.url}").note
    note.send()
    first.refuse()
    note.send()
    assert (app.depth(), second.accepted) == (2, 1)


def test_a_broker_that_is_down_is_named_and_the_password_is_not(app, caplog):
    port = free_port()
    note = app.load(broker_url=f"amqp://shop:hunter2@127.0.0.1:{port}", send_timeout="400ms").note
    with pytest.raises(jobs.BrokerUnavailable, match=f"127.0.0.1:{port}") as caught:
        note.send()
    assert "hunter2" not in str(caught.value) + caplog.text
    with pytest.raises(jobs.BrokerUnavailable):
        asyncio.run(note.asend())
    with pytest.raises(jobs.BrokerUnavailable) as caught, jobs.bulk():
        sent = [note.send(number) for number in range(3)]
    assert caught.value.messages == sent


@pytest.mark.slow
def test_an_unconfirmed_send_is_in_doubt_and_asend_keeps_the_loop_free(app, proxy):
    way = proxy(app.broker_url)
    app.load().note.send()  # Making the queue may take longer than the timeout.
    note = app.load(broker_url=way.url, send_timeout="3s").note
    note.send()
    way.stall(requests=False)

    async def main():
        sending = asyncio.ensure_future(note.asend("doubted"))
        while app.depth() < 3:
            await asyncio.sleep(0.01)
        assert not sending.done()
        await sending

    with pytest.raises(jobs.SendTimeout) as caught:
        asyncio.run(main())
    assert [message.args for message in caught.value.messages] == [("doubted",)]


def test_bulk_confirms_what_was_sent_before_an_error(app):
    note = app.load().note
    with pytest.raises(ZeroDivisionError), jobs.bulk():
        note.send()
        note.send(1 / 0)
    assert app.depth() == 1


def test_an_interrupted_send_does_not_hold_up_the_next(app, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    note = app.load().note
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("jobs.backends.rabbitmq.loop.Loop.soon", interrupt)
        note.send()
    note.send()
    assert app.depth() in (1, 2)  # The first is in doubt.


def test_a_deleted_queue_is_made_again(app):
    note = app.load().note
    note.send()
    with app.channel() as channel:
        channel.queue_delete("test.default")
    note.send()
    assert app.depth() == 1


def test_a_job_that_comes_due_while_its_queue_is_missing_is_parked_and_then_runs(app):
    note = app.load().note
    note.with_options(delay="1h").send()  # The first send to new queues takes over a second.
    with app.channel() as channel:
        note.with_options(delay="3s").send()
        channel.queue_delete("test.default")
    wait_until(lambda: app.depth(":parked") == 1)
    assert "1 delayed job came due for a queue that is missing" in app.cli("doctor").stdout
    app.worker()
    app.wait_for("ran")


def test_urls_as_people_paste_them(app, monkeypatch):
    base = app.broker_url.removesuffix("/%2F")
    forms = [
        base,
        f"{base}/",
        f"{base}/%2F ",
        f"{base}//",
        base.replace("amqp", "AMQP"),
        f"{base}/%2f\r\n",
        f'"{base}"',
    ]
    note = app.load().note
    for form in forms:
        jobs.configure(broker_url=form)
        note.send()
    assert app.depth() == len(forms)


def test_a_password_with_special_characters(app, shared_rabbitmq):
    password = "p#s@s;w"
    management(shared_rabbitmq, "users/odd", {"password": password, "tags": ""})
    management(shared_rabbitmq, "permissions/%2F/odd", {"configure": ".*", "write": ".*", "read": ".*"})
    address = urlsplit(app.broker_url).netloc.rpartition("@")[2]
    note = app.load(broker_url=f"amqp://odd:{quote(password, safe='')}@{address}").note
    note.send()
    with pytest.raises(jobs.ConfigError, match="Percent-encode"):
        jobs.configure(broker_url=f"amqp://odd:{password}@{address}")
    jobs.configure(broker_url=f"amqp://odd:wrong@{address}")
    with pytest.raises(jobs.ConfigError, match="refused the login"):
        note.send()
    assert app.depth() == 1


def test_actors_may_be_imported_before_configure(app):
    source = f"import jobs, tasks; jobs.configure(broker_url={app.broker_url!r}, namespace='test'); tasks.note.send()"
    app.run(source, env={"JOBS_BROKER_URL": f"amqp://127.0.0.1:{free_port()}", "JOBS_NAMESPACE": None})
    assert app.depth() == 1


def test_a_queue_with_other_arguments_gives_one_error_and_keeps_its_messages(app):
    with app.channel() as channel:
        channel.queue_declare("test.default", durable=True)
    for _ in range(3):
        app.publish_raw("default", b"theirs")
    with pytest.raises(
        jobs.ConfigError, match=r"'test\.default' exists with other.*none.*we need.*Use another"
    ):
        app.load().note.send()
    result = app.cli("worker", "tasks", "--processes", "2")
    assert result.returncode == 1
    assert result.stderr.count("exists with other arguments") == 1
    assert app.depth() == 3


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_tls_a_memory_alarm_and_a_kill_right_after_the_first_send(make_app, redis_url, tmp_path):
    tls = make_tls(tmp_path)
    with RabbitMQ(tmp_path / "rabbitmq", tls=tls) as server:
        app = make_app(server.url, redis_url)
        app.write(TASKS)
        options = quote(repr({"ca_certs": str(tls.ca)}))
        note = app.load(broker_url=f"{server.tls_url}?ssl_options={options}", send_timeout="20s").note
        note.send()
        server.kill()
        server.start()
        wait_until(lambda: app.depth() == 1)

        with jobs.bulk():
            for _ in range(2000):
                note.send()
        jobs.configure(send_timeout="4s")
        note.send()
        server.ctl("set_vm_memory_high_watermark", "0.00001")
        with pytest.raises(jobs.SendTimeout, match="alarm"):
            note.send("in doubt")
        app.worker()
        app.wait_for("ran", 2002)
        server.ctl("set_vm_memory_high_watermark", "0.6")
        note.send("after")
        app.wait_for("ran", tag="after")
