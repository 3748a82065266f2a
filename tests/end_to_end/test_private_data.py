"""One application uses every store. SECRET is sensitive, and PRIVATE is only encrypted."""

import json

import pytest
import redis
import sqlalchemy as sa
from cryptography.fernet import Fernet

import jobs
from jobs.app.runtime import get_broker
from jobs.contrib.sqlalchemy import add_tables
from jobs.database.tables import metadata
from support import wait_until

pytestmark = pytest.mark.slow

SECRET, PRIVATE = "marker-secret", "marker-private"
TASKS = """
    import logging
    import jobs, ledger, sentry_sdk
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

    class Capture(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                ledger.record("sentry", text=item.get_bytes().decode())

    class Exporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                ledger.record("span", text=span.to_json())

    def monitor():
        pii = {"send_default_pii": True} if sentry_sdk.VERSION < "3" else {"data_collection": {"user_info": True}}
        sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=Capture, auto_enabling_integrations=False, **pii)
        trace.set_tracer_provider(provider := TracerProvider())
        provider.add_span_processor(SimpleSpanProcessor(Exporter()))

    @jobs.actor(sensitive=["card"], max_retries=0, track=True, store_results=True)
    def charge(note, card):
        try:
            raise ValueError(f"{note} {card}")
        except ValueError:
            logging.getLogger("shop").exception("Charging %s", card, extra={"card": card})
            raise

    @jobs.actor(min_backoff="1h", max_backoff="1h")
    def retries(note):
        raise ValueError(note)

    @jobs.actor(track=True, store_results=True)
    def echo(note, report=None):
        return note

    @jobs.actor(sensitive=["card"], rate_limit="1/h", queue_name="limited")
    def limited(note, card): ...

    @jobs.subscriber("paid", group="billing", sensitive=["event.body.card"])
    def bill(event):
        raise jobs.Reject(event.body)
"""


def in_the_broker(app):
    queues = [".default:dead", ".group:billing:dead", *(f":delay.{level}" for level in range(28))]
    with app.channel() as channel:
        for queue in queues:
            while (got := channel.basic_get(app.namespace + queue))[0]:
                yield got[1].headers, got[2]


def in_redis(app):
    with redis.Redis.from_url(app.redis_url) as client:
        read = {
            b"string": client.get,
            b"hash": client.hgetall,
            b"set": client.smembers,
            b"list": lambda key: client.lrange(key, 0, -1),
            b"zset": lambda key: client.zrange(key, 0, -1),
            b"stream": client.xrange,
            b"none": repr,
        }
        return {key: read[client.type(key)](key) for key in client.scan_iter(f"{app.namespace}:*")}


def in_tables(connection, tables):
    return {name: [*map(tuple, connection.execute(table.select()))] for name, table in tables.items()}


def test_no_store_and_no_output_has_the_marker(database_app):
    app = database_app
    app.env |= {"JOBS_HISTORY": "1d", "JOBS_ENCRYPTION_KEYS": (key := Fernet.generate_key().decode())}
    app.write(TASKS)
    worker = app.worker(modules=["tasks:monitor"])
    tasks = app.load(history="1d", encryption_keys=key)

    dead = jobs.fan_out(
        [tasks.charge.message(PRIVATE, SECRET), tasks.echo.message(PRIVATE)], then=tasks.echo.message(PRIVATE)
    )
    echo = tasks.echo.send(PRIVATE)
    tasks.retries.send(PRIVATE)
    (tasks.retries.with_options(max_retries=0).message(PRIVATE) | tasks.charge.message(card=SECRET)).run()
    tasks.charge.with_options(delay="1h").send(PRIVATE, SECRET)
    jobs.schedule("yearly", tasks.charge.message(PRIVATE, SECRET), every="365d")
    jobs.publish("paid", {"note": PRIVATE, "card": SECRET})
    for _ in range(2):  # As from a sender that lacks the actor.
        app.cli("send", "limited", json.dumps(PRIVATE), json.dumps(SECRET), "--queue=limited", check=True)

    assert echo.get_result(block=True, timeout=60_000) == PRIVATE
    wait_until(lambda: not dead.progress().pending and len(jobs.search(state="dead")) == 3, 60)
    wait_until(
        lambda: len(jobs.search(state="delayed")) == 2 and jobs.search(actor="limited", state="done"), 60
    )
    wait_until(lambda: jobs.search(state="held"), 60)
    assert dead.results() == [None, PRIVATE]
    assert dead.dead_members()[0].error == f"ValueError: {PRIVATE} [hidden]"
    found = jobs.search(actor="charge", arguments={"note": PRIVATE})
    assert [job.arguments for job in found] == [{"note": PRIVATE, "card": "[hidden]"}] * 2

    wait_until(lambda: sum('"job.reason"' in each["text"] for each in app.records("sentry")) == 3, 60)
    outputs = [worker.log, repr(app.records("sentry")), repr(app.records("span")), repr(found)]
    outputs.append(app.cli("dead", "export", check=True).stdout)
    for output in outputs:
        assert PRIVATE in output and "[hidden]" in output
        assert SECRET not in output and key not in output
    keyless = app.cli("dead", "export", env={"JOBS_ENCRYPTION_KEYS": None}, check=True).stdout
    assert "not in encryption_keys" in keyless and "marker" not in keyless

    engine = sa.create_engine(f"sqlite:///{app.directory}/shop.db")
    (shop := add_tables(sa.MetaData())).create_all(engine)
    jobs.configure(outbox=engine)
    with engine.begin() as connection:
        tasks.echo.send(PRIVATE)
    with engine.connect() as connection:
        outbox = in_tables(connection, shop.tables)
    engine.dispose()
    with get_broker().database.transaction(write=False) as connection:
        tables = in_tables(connection, metadata.tables)
    messages = list(in_the_broker(app))
    assert len(messages) == 5
    for store in (
        messages,
        in_redis(app),
        outbox,
        tables["jobs_history"],
        tables["jobs_held"],
        tables["jobs_schedules"],
    ):
        assert "jobs:fernet:" in repr(store)
    assert "marker" not in repr([messages, in_redis(app), outbox, tables])


def test_the_commands_take_the_encoder_from_a_module(app):
    app.write("""
        import zlib
        import dramatiq, jobs, ledger

        class Compressing(dramatiq.JSONEncoder):
            def encode(self, data):
                return zlib.compress(super().encode(data))

            def decode(self, data):
                return super().decode(zlib.decompress(data))

        dramatiq.set_encoder(Compressing())

        @jobs.actor
        def note(text):
            ledger.record("noted", text=text)

        @jobs.subscriber("noted", group="notes")
        def hear(event):
            note(event.body)
    """)
    app.worker()
    app.cli("send", "note", '"job"', "--module=tasks", check=True)
    app.cli("publish", "noted", '"event"', "--module=tasks", check=True)
    assert {each["text"] for each in app.wait_for("noted", 2)} == {"job", "event"}
