"""Whatever arrives in a queue is a usable job or an InvalidJob, and whatever is sent comes back the same."""

import json

from dramatiq import Message
from hypothesis import given
from hypothesis import strategies as st

from jobs.core import envelope, retry_state
from jobs.core.errors import InvalidJob
from support.fuzzing import anything, damaged, fuzz, json_values, odd_values, scalars

OPTIONS = ["retries", "max_retries", "time_limit", "eta", "priority", "order_key", "idempotency_key"]
JOB = {
    "queue_name": "q",
    "actor_name": "a",
    "args": [1, ["x"]],
    "kwargs": {"k": 2.5},
    "options": {"retries": 1},
    "message_id": "id",
    "message_timestamp": 1,
}
options = st.dictionaries(st.sampled_from(OPTIONS), scalars | odd_values, max_size=2)
changed_fields = st.dictionaries(st.sampled_from(list(JOB)), anything | options, max_size=2)
bodies = changed_fields.map(lambda fields: json.dumps(JOB | fields, default=repr).encode())
headers = st.none() | st.fixed_dictionaries({envelope.IDEMPOTENCY_HEADER: json_values | st.binary()})


def survives_a_retry(body, headers=None):
    try:
        message = envelope.decode(body, headers)
    except InvalidJob as error:
        return len(str(error).encode()) < 3000
    original = envelope.decode(body).options
    message.options["retries"] = 2
    again = retry_state.apply(
        envelope.decode(body, envelope.headers_of(message.options)), retry_state.pack(message, original)
    )
    return again.asdict() == message.asdict()


@fuzz
@given(bodies, headers)
def test_a_message_with_any_fields_is_refused_or_can_be_retried(body, headers):
    assert survives_a_retry(body, headers)


@fuzz
@given(damaged(st.just(json.dumps(JOB).encode())) | st.binary())
def test_damaged_bytes_are_refused_or_can_be_retried(body):
    assert survives_a_retry(body)


@fuzz
@given(st.lists(json_values | odd_values, max_size=2), options)
def test_a_job_is_refused_at_send_or_arrives_as_it_went(args, options):
    message = Message("q", "a", tuple(args), {}, options)
    try:
        body = envelope.encode(message)
    except InvalidJob:
        return
    assert envelope.decode(body, envelope.headers_of(options)).asdict() == message.asdict()


@fuzz
@given(
    damaged(st.just(b'{"id":"i","timestamp":1,"options":{"retries":1,"eta":5},"removed":["a"]}')) | anything
)
def test_any_carried_header_is_refused_or_leaves_a_job(packed):
    try:
        message = retry_state.apply(envelope.decode(json.dumps(JOB).encode()), packed)
    except InvalidJob as error:
        assert len(str(error).encode()) < 3000
        return
    envelope.check_options(message.options)
