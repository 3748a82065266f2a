"""The pure logic behind the status figures and the error groups."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from jobs.dead.letter import pattern_of
from jobs.inspection.histogram import Histogram, bucket_of
from jobs.inspection.trends import Mark, hot_partitions, trend, with_mark


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0.0002, 86400), min_size=1), st.sampled_from([0.5, 0.95, 0.99]))
def test_a_quantile_is_within_a_tenth_of_the_exact_one(times, share):
    histogram = Histogram()
    for seconds in times:
        histogram.add(bucket_of(seconds), 1)
    exact = sorted(times)[math.ceil(share * len(times)) - 1]
    assert histogram.quantile(share) == pytest.approx(exact, rel=0.1)


def test_no_jobs_have_no_quantile():
    assert Histogram().quantile(0.5) is None


def mark(at, ready=0, delivered=0, failed=0, wait_seconds=0.0, wait=None):
    return Mark(at, ready, ready, delivered, failed, delivered, wait_seconds, wait)


def test_arrivals_are_what_left_plus_what_the_backlog_gained():
    found = trend([mark(100, ready=50)], mark(110, ready=350, delivered=200, failed=10, wait_seconds=600))
    assert found == (3, 50, 20, 1)


@pytest.mark.parametrize("marks", [[], [mark(-500)], [mark(99.9)], [mark(90, delivered=7)]])
def test_rates_are_unknown_without_a_comparable_mark(marks):
    assert trend(marks, mark(100, ready=5)) == (None, None, None, None)


def test_counts_that_arrive_late_make_no_spike():
    before, behind = mark(100), replace(mark(120), whole=False)
    assert trend([before], behind).delivered_rate is None
    assert trend([behind], mark(122, delivered=220)).delivered_rate is None
    marks = with_mark(with_mark([before], behind), mark(121, delivered=210))
    assert trend(marks, mark(122, delivered=220)).delivered_rate == 10


def test_the_wait_of_a_stalled_queue_grows_with_the_clock():
    assert trend([mark(100, ready=5, wait=2.0)], mark(700, ready=5)).wait == 602
    assert trend([mark(100, ready=5, wait=2.0)], mark(106)).wait == 0


@pytest.mark.parametrize(
    "depths, hot",
    [([], []), ([900], []), ([0, 3, 0], []), ([900, 1000, 950], []), ([10, 400, 20, 0], [1]), ([50, 0], [0])],
)
def test_a_partition_is_hot_beside_the_others(depths, hot):
    assert hot_partitions(depths) == hot


@pytest.mark.parametrize(
    "one, other, alike",
    [
        ("KeyError: order 17", "KeyError: order 4,211", True),
        ("No 0f8fad5b-d9cb-469f-a165-70867728950e", "No 7c9e6679-7425-40de-944b-e07fc1f90ae7", True),
        ("Bounce: ada@example.com", "Bounce: bo.b+x@example.org", True),
        ("<Order at 0x7f3a2c>\nfirst", "<Order at 0x7fffe0>\nsecond", True),
        ("KeyError: order 17", "ValueError: order 17", False),
        ("HTTP 404 for order 1", "HTTP 503 for order 1", False),
        ("404 Client Error: x", "429 Client Error: x", False),
    ],
)
def test_errors_are_grouped_without_their_particulars(one, other, alike):
    assert (pattern_of(one) == pattern_of(other)) is alike
