"""What is refused before anything reaches the broker."""

from decimal import Decimal

import pytest

import jobs
from jobs.app import runtime


@pytest.fixture(autouse=True)
def broker(broker_url, redis_url):
    yield jobs.configure(broker_url=broker_url, redis_url=redis_url, namespace="refused")
    runtime.reset()


def handle(event):
    pass


@pytest.mark.parametrize(
    ("pattern", "options", "complaint"),
    [
        ("a", {"group": None}, "give it a group"),
        ("a", {"broadcast": True}, "takes no group"),
        ("a", {"group": "two words"}, "cannot name a queue"),
        ("orders*", {}, "handle: The pattern 'orders\\*' has the word"),
        ("a..b", {}, "has the word ''"),
        ("a" * 181, {}, "limit of 180 bytes"),
        ([], {}, "A pattern is text"),
        ("a", {"where": {"region": "US"}}, "handle: where at 'region'"),
        ("a", {"where_body": {"a": {"b": [{"numeric": [">"]}]}}}, "handle: where_body at 'a.b'"),
        ("a", {"order_by": "{event.id}"}, "Use ordered=True"),
        ("a", {"queue_name": "q"}, "Its group is its queue"),
        ("a", {"ordered": True, "priority": -1}, "no priority"),
        ("a", {"partitions": 4}, "goes with ordered=True"),
        ("a", {"ordered": True, "partitions": 0}, "from 1 to 256"),
        ("a", {"max_retrys": 1}, "Did you mean 'max_retries'"),
    ],
)
def test_a_bad_subscriber_is_refused_and_leaves_nothing(broker, pattern, options, complaint):
    with pytest.raises(jobs.ConfigError, match=complaint):
        jobs.subscriber(pattern, **{"group": "g"} | options)(handle)
    assert not broker.actors
    jobs.subscriber("#", group="g")(handle)


def test_a_subscriber_takes_one_event():
    def body_alone(order: Decimal): ...

    with pytest.raises(jobs.ConfigError, match=r"order: jobs.Event\[Decimal\]"):
        jobs.subscriber("a", group="g")(body_alone)
    with pytest.raises(jobs.ConfigError, match="one argument"):
        jobs.subscriber("a", group="g")(lambda: None)
    with pytest.raises(jobs.ConfigError, match="needs a pattern"):
        jobs.subscriber(handle)


def test_subscribers_share_a_group_only_if_no_topic_matches_two_of_them():
    jobs.subscriber("orders.*", group="g")(handle)
    jobs.subscriber("orders.*.*", group="g", actor_name="longer")(handle)
    with pytest.raises(jobs.ConfigError, match="handle and other share the group 'g', and some topics"):
        jobs.subscriber("#.created", group="g", actor_name="other")(handle)
    with pytest.raises(jobs.ConfigError, match="both or neither"):
        jobs.subscriber("users.*", group="g", actor_name="other", ordered=True)(handle)


def test_a_subscriber_can_be_called_but_not_sent_to():
    echo = jobs.subscriber("a", group="g", actor_name="echo")(lambda event: event.body)
    assert echo(jobs.Event(topic="a", body=7)) == 7
    with pytest.raises(jobs.InvalidJob, match="jobs.publish"):
        echo.send(jobs.Event(topic="a", body=7))


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"topic": "orders.*"}, "has a wildcard"),
        ({"topic": "orders created"}, "a space"),
        ({"topic": "a\x1b[2J"}, "cannot be printed"),
        ({"topic": None}, "A topic is text"),
        ({"body": object()}, "cannot encode"),
        ({"body": float("nan")}, "cannot be encoded"),
        ({"body": nested(70)}, "64 levels"),
        ({"body": nested(50_000)}, "64 levels"),
        ({"body": "x" * 2**23}, "8 MiB"),
        ({"attributes": {"a": {"b": 1}}}, "attribute 'a' cannot be sent"),
        ({"attributes": {"a": list(range(257))}}, "limit of 256"),
        ({"attributes": ["a"]}, "takes a dict"),
        ({"key": "\ud800"}, "UTF-8"),
        ({"idempotency_key": ""}, "1 to 1,024 bytes"),
        ({"delay": 60}, "Add a unit"),
    ],
)
def test_a_bad_event_is_refused(options, complaint):
    with pytest.raises(jobs.InvalidJob, match=complaint):
        jobs.publish(**{"topic": "a"} | options)


def test_a_bad_cron_actor_is_refused():
    with pytest.raises(jobs.ConfigError, match="Each parameter needs a default"):
        jobs.actor(handle, cron="@daily")
    with pytest.raises(jobs.ConfigError, match="timezone= goes with cron="):
        jobs.actor(handle, timezone="UTC")
    with pytest.raises(jobs.ConfigError, match="nightly: cron='61 .* bad minute"):
        jobs.actor(lambda: None, actor_name="nightly", cron="61 * * * *")


@pytest.mark.parametrize("limit_first", [False, True])
@pytest.mark.parametrize(
    ("limit", "ordered", "complaint"),
    [
        ({"max_length": 5}, False, "never holds up a publisher"),
        ({"send_rate": "5/s"}, False, "never holds up a publisher"),
        ({"max_length": 5, "when_full": "drop_oldest"}, True, "ordered"),
    ],
)
def test_a_limit_that_a_group_cannot_keep_is_refused(limit, ordered, complaint, limit_first):
    steps = [
        lambda: jobs.subscriber("a", group="g", ordered=ordered)(handle),
        lambda: jobs.queue("group:g", **limit),
    ]
    steps.pop(limit_first)()
    with pytest.raises(jobs.ConfigError, match=complaint):
        steps[0]()
