"""A guard that is wrongly set is refused where it is declared, with the cause."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jobs
from jobs.app import runtime
from jobs.core.rates import parse_rate
from jobs.middleware.scopes import short_name


@pytest.fixture(autouse=True)
def fresh_broker():
    runtime.reset()
    yield
    runtime.reset()


def declare(name="call", **options):
    return jobs.actor(lambda tenant: None, actor_name=name, **options)


@pytest.mark.parametrize(
    ("text", "starts", "period"),
    [
        ("100/s", 100, 1),
        (" 5 / M ", 5, 60),
        ("1_000 per hour", 1000, 3600),
        ("10/30s", 10, 30),
        ("0.5/s", 1, 2),
        ("2.5/s", 2, 0.8),
    ],
)
def test_rates_are_read_as_people_write_them(text, starts, period):
    assert parse_rate(text, "rate") == (starts, pytest.approx(period))


@settings(derandomize=True, deadline=None)
@given(st.text("0123456789./ _smhdper-", max_size=12))
def test_any_text_is_a_usable_rate_or_a_config_error(text):
    try:
        pace = parse_rate(text, "rate")
    except jobs.ConfigError as error:
        assert "rate=" in str(error)
    else:
        assert pace.starts >= 1 and pace.interval > 0


@settings(derandomize=True, deadline=None)
@given(*[st.tuples(*[st.text("a:%3A#\n", max_size=4)] * 2)] * 2)
def test_no_two_owners_and_keys_share_a_name(one, other):
    assert (short_name(*one) == short_name(*other)) == (one == other)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: declare(rate_limit=100), "call: rate_limit=100 is not a rate"),
        (lambda: declare(rate_limit="0/s"), "more than zero"),
        (lambda: declare(rate_limit="5/fortnight"), "is not a rate"),
        (lambda: declare(rate_limit=jobs.Rate("1/s", per="{tennant}")), "Did you mean 'tenant'"),
        (lambda: jobs.Rate("1/s", burst=0), "burst=0"),
        (lambda: jobs.Rate("1/s", name=""), "name=''"),
        (lambda: declare(concurrency=0), "call: concurrency=0"),
        (lambda: declare(concurrency=True), "whole number"),
        (lambda: jobs.Concurrency(1, lease="10ms"), "too short"),
        (lambda: declare(breaker=5), "takes a jobs.Breaker"),
        (lambda: jobs.Breaker(cooldown=30), 'as in "30s"'),
        (lambda: jobs.Breaker(on="OSError"), "exception class"),
        (lambda: declare(idempotency_key="tenant"), "the same for every job"),
        (lambda: declare(idempotency_key="{tenant}", idempotency_ttl=60), "not a duration"),
        (lambda: declare(idempotency_key="{tenant}", idempotency_ttl="0s"), "more than zero"),
        (lambda: declare(unique=True), "takes a template"),
        (
            lambda: [declare(n, rate_limit=jobs.Rate(f"{len(n)}/s", name="x")) for n in ("a", "bb")],
            "share the name",
        ),
        (lambda: jobs.queue("q", max_length=0), "'q': max_length=0"),
        (lambda: jobs.queue("q", max_length=5, when_full="drop"), "not one of reject, block"),
        (lambda: jobs.queue("q", when_full="block"), "needs a max_length"),
        (lambda: jobs.queue("q", max_length=5, when_full="sample", sample=10), "a share"),
        (lambda: jobs.queue("q", send_rate="fast"), "send_rate='fast' is not a rate"),
        (lambda: jobs.queue("q", max_length=5, when_full="drop_oldest", partitions=2), "is ordered"),
    ],
)
def test_mistakes_are_named(mistake, cause):
    with pytest.raises(jobs.ConfigError, match=cause):
        mistake()
