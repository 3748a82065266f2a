"""The real SDK, with an exporter that writes each span to the ledger."""

import pytest

from jobs.dev.process import free_port

TRACING = """
    import ledger
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter

    class Exporter(SpanExporter):
        def export(self, spans):
            for span in spans:
                ledger.record(
                    "span", name=span.name, kind=span.kind.name, status=span.status.status_code.name,
                    trace=span.context.trace_id, id=span.context.span_id, parent=span.parent and span.parent.span_id,
                    links=[link.context.span_id for link in span.links], attributes=dict(span.attributes),
                )

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(Exporter()))
    trace.set_tracer_provider(provider)
    tracer = trace.get_tracer("shop")
"""
TASKS = """
    import jobs, ledger
    from opentelemetry import baggage
    from tracing import tracer

    @jobs.actor(queue_name="emails", min_backoff=10, max_backoff=20)
    def flaky():
        ledger.record("baggage", tenant=baggage.get_baggage("tenant"))
        if jobs.current().attempt == 1:
            raise ValueError("not yet")

    @jobs.actor
    async def outer():
        with tracer.start_as_current_span("inner"):
            await plain.asend()

    @jobs.actor
    def plain():
        pass

    @jobs.subscriber("orders.*", group="billing")
    def bill(event: jobs.Event):
        pass

    @jobs.subscriber("orders.*", group="stock")
    def reserve(event: jobs.Event):
        pass
"""


@pytest.fixture(scope="module")
def traced(module_app):
    module_app.write(TRACING, "tracing")
    module_app.write(TASKS)
    module_app.worker()
    return module_app


def request(app, body, spans, before="", **options):
    """Run `body` under a span. Returns that span, and then the others of its trace in the order of their ends."""
    source = (
        f"import jobs, ledger, tasks\n{before}\nwith tasks.tracer.start_as_current_span('GET'):\n    {body}"
    )
    app.run(source, **options)
    root = app.records("span", name="GET")[-1]
    return root, *(span for span in app.wait_for("span", spans + 1, trace=root["trace"]) if span != root)


def of_kind(kind, spans):
    return [span for span in spans if span["kind"] == kind]


@pytest.mark.rabbitmq
def test_each_attempt_is_a_consumer_span_under_the_producer_span(traced):
    tenant = (
        "from opentelemetry import baggage, context; context.attach(baggage.set_baggage('tenant', 'acme'))"
    )
    root, *spans = request(traced, "ledger.record('sent', id=tasks.flaky.send().message_id)", 3, tenant)
    (send,) = of_kind("PRODUCER", spans)
    first, second = sorted(of_kind("CONSUMER", spans), key=lambda span: span["attributes"]["jobs.attempt"])
    assert (send["name"], send["parent"]) == ("send module.work:emails", root["id"])
    for span, operation in [(send, "send"), (first, "process"), (second, "process")]:
        assert span["attributes"].items() >= {
            ("messaging.system", "rabbitmq"),
            ("messaging.operation.type", operation),
            ("messaging.operation.name", operation),
            ("messaging.destination.name", "module.work:emails"),
            ("messaging.rabbitmq.destination.routing_key", "emails"),
            ("messaging.message.id", traced.records("sent")[0]["id"]),
            ("server.address", "127.0.0.1"),
        }
    assert all(span["parent"] == send["id"] and span["links"] == [send["id"]] for span in (first, second))
    assert (first["status"], first["attributes"]["error.type"]) == ("ERROR", "ValueError")
    assert (second["status"], second["attributes"]["jobs.outcome"]) == ("UNSET", "done")
    assert [record["tenant"] for record in traced.records("baggage")] == ["acme", "acme"]


@pytest.mark.slow
def test_a_workflows_steps_and_children_are_in_the_trace_of_its_start(app):
    app.env["JOBS_DATABASE_URL"] = f"sqlite:///{app.directory}/jobs.db"
    app.write(TRACING, "tracing")
    app.write("""
        import jobs
        from tracing import tracer

        @jobs.actor
        def step(): ...

        @jobs.workflow
        def child(flow):
            flow.run(step)

        @jobs.workflow
        def parent(flow):
            flow.run(step), flow.sleep("1ms"), flow.run(child)
    """)
    app.worker()
    _, *spans = request(app, "tasks.parent.with_options(id='order-7').start()", 7)
    ran = [span["attributes"] for span in of_kind("CONSUMER", spans)]
    assert sorted(each["jobs.actor"] for each in ran) == ["child", "step", "step"]
    assert [each["jobs.workflow_run"] for each in ran].count("order-7") == 2


def test_an_async_job_is_the_parent_of_its_own_spans_and_sends(traced):
    span, *others = request(traced, "with jobs.bulk(): tasks.outer.send()", 5)
    chain = []
    while span := next((other for other in others if other["parent"] == span["id"]), None):
        chain.append(span["kind"])
    assert chain == ["PRODUCER", "CONSUMER", "INTERNAL", "PRODUCER", "CONSUMER"]


@pytest.mark.rabbitmq
def test_an_event_has_one_producer_span_and_a_consumer_span_for_each_group(traced):
    _, *spans = request(traced, "jobs.publish('orders.paid', {})", 3)
    (publish,) = of_kind("PRODUCER", spans)
    assert publish["name"] == "publish module.events:orders.paid"
    groups = {
        (s["attributes"]["messaging.consumer.group.name"], s["parent"]) for s in of_kind("CONSUMER", spans)
    }
    assert groups == {("billing", publish["id"]), ("stock", publish["id"])}


def test_a_failed_send_is_an_error(traced):
    env = {"JOBS_BROKER_URL": f"amqp://127.0.0.1:{free_port()}", "JOBS_SEND_TIMEOUT": "200ms"}
    _, send = request(traced, "tasks.plain.send()", 1, env=env, check=False)
    assert (send["status"], send["attributes"]["error.type"]) == ("ERROR", "jobs.errors.BrokerUnavailable")


@pytest.mark.parametrize("context", ["text", {"traceparent": 7}, {"traceparent": "00-zz"}])
def test_a_broken_trace_context_does_not_fail_the_job(traced, context):
    before = len(traced.records("span", kind="CONSUMER", parent=None))
    job = {
        "queue_name": "default",
        "actor_name": "plain",
        "args": [],
        "kwargs": {},
        "options": {"otel": context},
    }
    traced.publish_raw("default", job)
    span = traced.wait_for("span", before + 1, kind="CONSUMER", parent=None)[-1]
    assert span["attributes"]["jobs.outcome"] == "done"


def test_the_trace_passes_through_the_outbox_and_a_relay_that_knows_nothing_of_it(traced):
    outbox = (
        "import sqlalchemy; from jobs.contrib.sqlalchemy import add_tables\n"
        "engine = sqlalchemy.create_engine('sqlite:///shop.sqlite3')\n"
        "add_tables(sqlalchemy.MetaData()).create_all(engine); jobs.configure(outbox=engine)"
    )
    root, send = request(traced, "with engine.begin(): tasks.plain.send()", 1, outbox)
    assert (send["parent"], send["attributes"]["jobs.result"]) == (root["id"], "diverted")
    traced.cli("relay", "--once", "--database=sqlite:///shop.sqlite3", check=True)
    assert traced.wait_for("span", trace=root["trace"], kind="CONSUMER")[0]["parent"] == send["id"]


def test_while_tracing_is_off_no_sdk_is_loaded_and_jobs_carry_nothing(app):
    app.write(TRACING, "tracing")
    app.write("""
        import sys, jobs, ledger

        @jobs.actor
        def look():
            ledger.record("loaded", modules=sorted({"sentry_sdk", "opentelemetry.sdk.trace"} & set(sys.modules)))
    """)
    app.worker()
    app.run("""
        import tasks
        assert tasks.look.send().options == {}
        tasks.look()
        import opentelemetry.trace, sentry_sdk
        assert tasks.look.send().options == {}
        import tracing
        assert "traceparent" in tasks.look.send().options["otel"]
    """)
    assert [record["modules"] for record in app.wait_for("loaded", 4)] == [[]] * 4
