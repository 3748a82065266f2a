"""Durations, rates and key templates: any input gives a sound value or a ConfigError that can be printed."""

import math
from datetime import timedelta
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobs.backends.rabbitmq.names import SLOTS, slot_of
from jobs.core.durations import format_duration, parse_duration, parse_millis
from jobs.core.errors import ConfigError, InvalidJob
from jobs.core.keys import Key
from jobs.core.rates import parse_rate
from support.fuzzing import anything, fuzz, soup

UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
NUMBERS = ("0", "1", "30", "1.5", ".", "-", "+", "e", "_", ",", "0.0000001")
spaces = st.sampled_from(["", " ", "  ", "\t"])
parts = st.lists(st.tuples(st.integers(0, 999), spaces, st.sampled_from(list(UNITS))), min_size=1, max_size=4)


def parsed(parse, *args):
    """The value, or None after a short refusal."""
    try:
        return parse(*args)
    except ConfigError as error:
        assert len(str(error).encode()) < 5000
        return None


def function(order, tenant="t", *rest, flag=False, **others):
    pass


@pytest.mark.slow
@fuzz
@given(soup(*NUMBERS, *UNITS) | anything | st.timedeltas())
def test_any_duration_is_refused_or_in_range(value):
    duration = parsed(parse_duration, value, "delay")
    assert duration is None or timedelta(0) <= duration <= timedelta(days=36500)


@fuzz
@given(soup(*NUMBERS, *UNITS) | anything)
def test_any_of_dramatiqs_times_is_refused_or_a_number(value):
    millis = parsed(parse_millis, value, "time_limit")
    assert millis is None or millis / 1000 >= 0


@fuzz
@given(parts, spaces, st.sampled_from([str.lower, str.upper]))
def test_a_duration_is_the_sum_of_its_parts_however_it_is_typed(parts, gap, case):
    text = gap + gap.join(f"{number}{space}{unit}" for number, space, unit in parts) + gap + "\r\n"
    expected = sum(number * UNITS[unit] for number, _, unit in parts)
    assert parse_duration(case(text), "delay").total_seconds() == pytest.approx(expected, abs=1e-6)


@fuzz
@given(st.floats(0, 365 * 86400))
def test_a_printed_duration_can_be_read_back(seconds):
    back = parse_duration(format_duration(seconds), "delay").total_seconds()
    assert math.isclose(back, seconds, rel_tol=0.06, abs_tol=0.001)


@fuzz
@given(st.builds("{}/{}".format, soup(*NUMBERS), soup(*NUMBERS, *UNITS, "hour", " per ")) | anything)
def test_any_rate_is_refused_or_in_range(value):
    pace = parsed(parse_rate, value, "rate_limit")
    assert pace is None or (pace.starts >= 1 and 0.99e-6 <= pace.interval <= 400 * 86400)


@fuzz
@given(st.integers(1, 999), spaces, st.sampled_from(["/", " per ", " PER "]), st.sampled_from(list(UNITS)))
def test_a_rate_means_the_same_however_it_is_typed(count, gap, divider, unit):
    pace = parse_rate(f"{gap}{count}{gap}{divider}{gap}{unit}{gap}\r\n", "rate_limit")
    assert pace == (count, pytest.approx(UNITS[unit]))


@fuzz
@given(
    soup("{", "}", "{order", "{tenant}", "{rest}", ".id", ".__class__", "[0]", "[id]", "[", "!r", ":"),
    anything,
)
def test_any_template_is_refused_or_gives_a_key_with_a_slot(template, order):
    if key := parsed(Key, template, function, "order_by"):
        try:
            text = key([order], {})
        except InvalidJob:
            return
        assert slot_of(text) in range(SLOTS)


@fuzz
@given(
    st.lists(
        st.sampled_from(["{order.id}", "{order.tags[0]}", "{tenant}", "{flag}", "{{", "}}", "-"]), min_size=1
    ),
    st.integers() | st.text(),
    st.booleans(),
)
def test_a_key_reads_as_str_format_would_however_the_job_is_called(pieces, value, by_name):
    template, order = "".join(pieces), SimpleNamespace(id=value, tags=[value])
    call = ((), {"order": order}) if by_name else ((order,), {})
    assert Key(template, function, "unique")(*call) == template.format(order=order, tenant="t", flag=False)
