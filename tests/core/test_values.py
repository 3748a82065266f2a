"""The pure logic: durations, backoff, the keys of delays, windows, partitions and settings."""

import math
import zlib
from collections import Counter
from datetime import timedelta
from multiprocessing import get_context
from unittest.mock import Mock
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobs import ConfigError
from jobs.app.settings import read_settings
from jobs.backends.rabbitmq import delays
from jobs.backends.rabbitmq.names import Names, slot_of
from jobs.core.durations import parse_duration
from jobs.core.envelope import new_id
from jobs.core.retries import backoff
from jobs.worker.assignment import assign
from jobs.worker.supervisor import restart_pause
from jobs.worker.windows import AdaptiveWindow, window_for

quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("250ms", 0.25), ("30s", 30), ("2h", 7200), ("1h 30m", 5400), (" 1.5 Hours\n", 5400), ("1d2h", 93600)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "delay") == timedelta(seconds=seconds)


@pytest.mark.parametrize(("value", "hint"), [(60, '"60s"'), ("60", '"60s"'), ("soon", "30s"), ("-1s", "30s")])
def test_what_is_no_duration_gets_a_hint(value, hint):
    with pytest.raises(ConfigError, match=hint):
        parse_duration(value, "delay")


@quick
@given(st.integers(0, 10**6), st.floats(0, 1e4), st.floats(0, 1e7), st.floats(0, 1))
def test_backoff_stays_between_its_limits(retries, shortest, longest, chance):
    assert min(shortest, longest) <= backoff(retries, shortest, longest, chance) <= longest


def test_backoff_doubles_and_keeps_its_jitter_at_the_ceiling():
    assert [backoff(retries, 15, 3600, 0) for retries in range(4)] == [15, 30, 60, 120]
    assert backoff(0, 15, 3600, 1) == 30
    assert (backoff(20, 15, 3600, 0), backoff(20, 15, 3600, 1)) == (1800, 3600)


@quick
@given(st.floats(0.001, 366 * 86400))
def test_a_routing_key_spells_the_delay_rounded_up(seconds):
    exchange, key = delays.entry(Names("n"), seconds, "a.b")
    ticks = int(key[: 2 * delays.LEVELS].replace(".", ""), 2)
    assert seconds - 1e-6 <= ticks / 8 < seconds + 0.125
    assert exchange == f"n:delay.{int(math.log2(ticks))}"
    assert key[2 * delays.LEVELS :] == "a.b"


def test_the_window_follows_duration_and_size():
    assert window_for(8, 0.00002, 200, 1) == 1000
    assert window_for(8, 30, 200, 1) == 8
    assert window_for(8, 0.00002, 8 * 2**20, 1) == 16


@pytest.fixture
def steered():
    consumer, pool = Mock(settled=True, full=False, held=0, window=8), Mock(size=8, free=8, waiting=[])
    return AdaptiveWindow(Mock(), Mock(), Mock(**{"broker.backend.consume.return_value": consumer}), pool)


def test_a_queue_keeps_its_share_of_the_window_between_two_deliveries(steered):
    assert not steered.has_work(now=0)
    steered.received = 1
    assert [steered.has_work(now) for now in (1, 1.5, 2.5)] == [True, True, False]


def test_the_window_widens_although_every_job_is_acked_between_two_looks(steered):
    steered.received = 1
    steered.steer(now=1, duration=0.00002, sharing=0)
    steered.consumer.take.assert_not_called()
    steered.received = 8
    steered.steer(now=2, duration=0.00002, sharing=0)
    steered.consumer.take.assert_called_once_with(1000)


def test_slots_never_change():
    assert [slot_of(key) for key in ("", "acct-1", "123456789")] == [0, zlib.crc32(b"acct-1") % 256, 0x26]


@quick
@given(st.integers(1, 64), st.sets(st.uuids().map(str), min_size=1, max_size=12))
def test_partitions_spread_evenly(partitions, members):
    loads = Counter(assign("q", partitions, sorted(members)))
    assert loads.total() == partitions
    assert max(loads.values()) - min(loads[member] for member in members) <= 1


def test_restarts_slow_down_and_stay_bounded():
    assert [restart_pause(deaths, 0) for deaths in (1, 2, 5, 100)] == [0, 0.25, 1, 2]
    assert [restart_pause(1, failed) for failed in (1, 2, 5000)] == [0.5, 1, 30]


@pytest.mark.parametrize("password", ["p#ss", "p/ss", "p?ss"])
def test_an_unreadable_url_gets_a_hint_and_is_not_quoted(password):
    with pytest.raises(ConfigError, match="Percent-encode") as caught:
        read_settings({"broker_url": f"amqp://user:{password}@127.0.0.1:5672/"})
    assert password not in str(caught.value)


def test_a_misspelt_setting_is_named():
    with pytest.raises(ConfigError, match="Did you mean 'broker_url'"):
        read_settings({"BROKER_URL": "amqp://x"})


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ids_are_version_4_uuids_that_no_fork_repeats():
    ids = [new_id()]
    with get_context("fork").Pool(1) as pool:
        ids += [pool.apply(new_id) for _ in range(5)]
    ids += [new_id() for _ in range(300)]
    assert len(set(ids)) == len(ids)
    assert [str(UUID(each, version=4)) for each in ids] == ids
