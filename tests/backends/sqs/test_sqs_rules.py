"""Names, bodies, filter policies and errors, against AWS's own rules."""

import json
import re

import botocore.session
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jobs
from jobs.app.settings import read_settings
from jobs.backends.sqs import errors, layout, wire
from jobs.backends.sqs.names import Names, group_id
from jobs.backends.sqs.options import Options, read_options
from jobs.core.events import topics
from jobs.core.events.filters import Policy
from jobs.core.events.interest import Interest

quick = settings(
    derandomize=True, max_examples=50, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
PARTS = ("main", "urgent", "ordered", "dead")
texts = st.lists(st.sampled_from("a~ \0\n\x7fé\uffff\U0001f600"), max_size=3).map("".join)
namespaces = st.sampled_from(["a", "a-", "a_", "a-a", "a_a", "-", "a--a"]) | st.just("n-" * 20)
pieces = st.sampled_from(["a", "-", "_", ".", "--dead", "--urgent", "é", "x" * 70])
queue_names = st.builds(
    lambda kind, rest: kind + "a" + "".join(rest),
    st.sampled_from(["", "group:"]),
    st.lists(pieces, max_size=3),
)


@quick
@given(st.sets(st.tuples(namespaces, queue_names), min_size=2, max_size=30))
def test_names_fit_and_never_collide(pairs):
    spaces = {namespace: Names(namespace) for namespace, _ in pairs}
    found = [spaces[namespace].queue(name, part) for namespace, name in pairs for part in PARTS]
    found += [name for each in spaces.values() for name in (each.delayed, each.private("x") + "0" * 12)]
    assert len(set(found)) == len(found)
    for name in found:
        assert re.fullmatch(r"[A-Za-z0-9_-]{1,80}|[A-Za-z0-9_-]{1,75}\.fifo", name)
        assert sum(name.startswith(each.prefix) for each in spaces.values()) == 1


def test_stored_names_stay_as_they_are():
    names = Names("jobs")
    assert [names.queue("send-mail", part) for part in PARTS] == [
        "jobs-send-mail",
        "jobs-send-mail--urgent",
        "jobs-send-mail--ordered.fifo",
        "jobs-send-mail--dead",
    ]
    assert names.queue("group:billing") == "jobs-group_billing--9017f4ad1674"
    assert Names("my-app").topic == "my_app_4c9a75cc--events"


@quick
@given(texts | st.just("k" * 129), texts)
def test_any_key_is_a_message_group_of_its_own(key, other):
    assert re.fullmatch(r"[!-~]{1,128}", group_id(key))
    assert (group_id(key) == group_id(other)) == (key == other)
    assert group_id(group_id(key + " ")) != group_id(key + " ")


@quick
@given(st.binary() | texts.map(str.encode), texts)
def test_any_bytes_travel_as_text_that_sqs_allows(body, header):
    text, attributes, size = wire.pack(body, wire.Note({"h": header}))
    for each in (text, attributes["jobs"]["StringValue"]):
        assert each and not any(c in "\ufffe\uffff" or (c < " " and c not in "\t\n\r") for c in each)
    assert size > len(text.encode()) + len(attributes["jobs"]["StringValue"])
    found, note, _ = wire.unpack({"Body": text, "MessageAttributes": attributes, "MessageId": "1"}, True)
    assert (found, note.headers) == (body, {"h": header})


def dotted(*words):
    return st.lists(st.sampled_from(words), min_size=1, max_size=3).map(".".join)


@quick
@given(st.lists(dotted("a", "ab", "*", "#"), min_size=1, max_size=2), st.lists(dotted("a", "ab"), min_size=8))
def test_a_filter_policy_lets_through_all_that_a_pattern_matches(patterns, published):
    policy = Policy(layout.filter_policy([Interest.of("s", patterns, None, None)]), nested=False)
    for topic in published:
        assert policy.matches({"topic": topic}) or not any(topics.matches(each, topic) for each in patterns)


def test_a_filter_policy_is_as_narrow_as_sns_allows():
    def policy(*patterns):
        return layout.filter_policy([Interest.of("s", patterns, None, None)])["topic"]

    assert policy("a.b", "c.*.d", "e.#") == ["a.b", {"prefix": "c."}, {"prefix": "e"}]
    assert policy("*.b", "a") == policy(*map(str, range(151))) == [{"exists": True}]


def test_each_error_in_the_service_models_is_retried_or_explained():
    used = {
        "sqs": "SendMessageBatch ReceiveMessage DeleteMessageBatch ChangeMessageVisibility CreateQueue",
        "sns": "PublishBatch Subscribe CreateTopic",
    }
    meaning = {}
    for service, operations in used.items():
        model = botocore.session.get_session().get_service_model(service)
        for shape in (
            shape for name in operations.split() for shape in model.operation_model(name).error_shapes
        ):
            status = shape.metadata.get("error", {}).get("httpStatusCode", 400)
            meaning[shape.error_code] = errors.of_code(shape.error_code, "", status, "send", "q")

    def codes(kind):
        return {code for code, error in meaning.items() if isinstance(error, kind)}

    throttling = {"RequestThrottled", "KmsThrottled", "KMSThrottling"}
    assert codes(jobs.BrokerUnavailable) == {
        *throttling,
        "OverLimit",
        "QueueDeletedRecently",
        "ConcurrentAccess",
    }
    assert codes(jobs.SendTimeout) == {"InternalError"}
    assert codes(errors.Missing) == {"QueueDoesNotExist", "NotFound"}
    assert all(code in str(meaning[code]) for code in meaning.keys() - codes(errors.Missing | errors.Denied))


@pytest.mark.parametrize(
    ("url", "options"),
    [
        (' "SQS://EU-West-1/" ', Options("eu-west-1")),
        ("sqs://us-gov-west-1?visibility_timeout=2m&wait_time=5s", Options("us-gov-west-1", 120, 5)),
    ],
)
def test_a_url_names_a_region(url, options):
    assert read_options(read_settings({"broker_url": url}).broker_urls[0]) == options


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sqs://", "must name one region"),
        ("sqs://AKIAKEY:s3cret@", "must name one region"),
        ("sqs://localhost:9324", "AWS_ENDPOINT_URL"),
        ("sqs://eu-west-1,sqs://eu-west-2", "must name one region"),
        ("sqs://eu-west-1?visibility_timout=5s", "Did you mean .*visibility_timeout"),
        ("sqs://eu-west-1?wait_time=21s", "from 1 to 20"),
        ("sqs://eu-west-1?wait_time=5", "Add a unit"),
    ],
)
def test_a_wrong_url_is_explained_and_never_quoted(url, cause):
    with pytest.raises(jobs.ConfigError, match=cause) as raised:
        read_settings({"broker_url": url})
    assert "s3cret" not in str(raised.value)


def test_a_strangers_numbers_keep_their_digits():
    raw = {
        "Body": '{"total": 12345678901234567.89}',
        "MessageId": "m",
        "Attributes": {"SentTimestamp": "1000"},
        "MessageAttributes": {"topic": {"DataType": "String", "StringValue": "t"}},
    }
    assert json.loads(wire.unpack(raw, True)[0], parse_float=str)["body"] == {"total": "12345678901234567.89"}
