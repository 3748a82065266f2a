"""OpenTelemetry: a producer span for each send, and under it a consumer span for each attempt."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from jobs.client.hooks import Middleware
from jobs.core import runs
from jobs.core.outcomes import Again, Dead, Outcome
from jobs.core.queues import EventQueue, WorkQueue
from jobs.core.text import describe

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

    from jobs.client.sender import Send
    from jobs.core.errors import Error
    from jobs.core.job import Job
    from jobs.core.sensitive import Secrets

OPTION = "otel"


class OpenTelemetry(Middleware):
    """It is on once the application has set a tracer provider."""

    _tracer: Tracer | None = None
    _asked = False

    def before_send(self, send: Send) -> None:
        if (tracer := self._find_tracer()) is None:
            return
        from opentelemetry import propagate, trace

        message = send.message
        if send.queue is None:
            facts = self._facts("publish", "send", None, message.actor_name)
        else:
            facts = self._facts("send", "send", send.queue, None) | {"jobs.actor": message.actor_name}
        facts["messaging.message.id"] = message.message_id
        # A workflow's step belongs to the trace in which its run started.
        parent = propagate.extract(_carrier(message.options)) if runs.OPTION in message.options else None
        span = tracer.start_span(_name(facts), parent, trace.SpanKind.PRODUCER, facts)
        send.state[OPTION], message.options[OPTION] = span, {}
        propagate.inject(message.options[OPTION], trace.set_span_in_context(span))

    def wants_send(self, send: Send) -> bool:
        return OPTION in send.state

    def after_send(self, send: Send, error: Error | None) -> None:
        """A send that a transaction or the outbox has taken comes here twice. Its span ends the first time."""
        if (span := send.state.pop(OPTION, None)) is not None:
            span.set_attribute("jobs.result", send.status)
            if error is not None:
                _record(span, error)
            span.end()

    def wants(self, job: Job) -> bool:
        return self._find_tracer() is not None

    @contextmanager
    def around(self, job: Job) -> Iterator[None]:
        from opentelemetry import context, propagate, trace

        assert self._tracer is not None
        sent_in, facts = propagate.extract(_carrier(job.options)), self._job_facts(job)
        sender = trace.get_current_span(sent_in).get_span_context()
        links = [trace.Link(sender)] if sender.is_valid else []
        span = self._tracer.start_span(_name(facts), sent_in, trace.SpanKind.CONSUMER, facts, links)
        job.state[OPTION] = span
        token = context.attach(trace.set_span_in_context(span, sent_in))
        try:
            yield
        finally:
            context.detach(token)
            _end(job, job.outcome)

    def observe(self, job: Job, outcome: Outcome) -> None:
        """An abandoned job never leaves `around`."""
        _end(job, outcome)

    def _find_tracer(self) -> Tracer | None:
        if self._tracer is None and hasattr(trace := sys.modules.get("opentelemetry.trace"), "use_span"):
            # Asking for the provider reads the environment, which is too slow to repeat for every job. Should
            # this protected name go, we only ask more often.
            if not self._asked or getattr(trace, "_TRACER_PROVIDER", True) is not None:
                self._tracer = _tracer_of(trace)
            self._asked = True
        return self._tracer

    def _facts(self, operation: str, kind: str, queue: WorkQueue | None, topic: str | None) -> dict[str, Any]:
        facts = self.broker.backend.span_attributes(queue, topic)
        return facts | {"messaging.operation.name": operation, "messaging.operation.type": kind}

    def _job_facts(self, job: Job) -> dict[str, Any]:
        topic = job.args[0]["topic"] if isinstance(job.queue, EventQueue) else None
        facts = self._facts("process", "process", job.queue, topic)
        if topic:
            facts["messaging.consumer.group.name"] = job.queue.name.partition(":")[2]
        if mark := runs.mark_of(job.message):
            facts["jobs.workflow_run"] = mark.run_id
        return facts | {
            "messaging.message.id": job.id,
            "jobs.actor": job.actor_name,
            "jobs.attempt": job.attempt,
        }


def _carrier(options: dict[str, Any]) -> dict[str, str]:
    given = options.get(OPTION)
    return {k: v for k, v in given.items() if isinstance(v, str)} if isinstance(given, dict) else {}


def _tracer_of(trace: Any) -> Tracer | None:
    provider = trace.get_tracer_provider()
    is_off = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_off else provider.get_tracer("jobs")


def _name(facts: dict[str, Any]) -> str:
    return f"{facts['messaging.operation.name']} {facts['messaging.destination.name']}"


def _end(job: Job, outcome: Outcome | None) -> None:
    if (span := job.state.pop(OPTION, None)) is None:
        return
    if outcome is not None:
        span.set_attributes({"jobs.outcome": outcome.kind, "jobs.reason": outcome.reason})
    if isinstance(outcome, Again | Dead):
        _record(span, job.error or Exception(outcome.reason), job.secrets)
    span.end()


def _record(span: Span, error: BaseException, secrets: Secrets | None = None) -> None:
    from opentelemetry.trace import StatusCode

    kind = type(error)
    span.set_attribute("error.type", f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))
    text = describe(error)
    if secrets is None:
        span.record_exception(error)
    else:
        text, frames = secrets.hide(text), secrets.hide("".join(traceback.format_exception(error)))
        facts = {"type": kind.__qualname__, "message": text.partition(": ")[2], "stacktrace": frames}
        span.add_event("exception", {f"exception.{name}": value for name, value in facts.items()})
    span.set_status(StatusCode.ERROR, text[:500])
