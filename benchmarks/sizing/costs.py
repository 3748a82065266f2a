"""Reads the servers' own counters around a stream of jobs."""

import re
import time
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import psutil
import redis

import jobs
from benchmarks.race.contenders import Contender
from benchmarks.race.track import STEP, Figures, Track, Trial
from jobs.dev.process import Server

# Erlang: write the log out to the queues' own files, and add up the live bytes of the queues' processes.
_FLUSH_AND_WEIGH = """
    ra_log_wal:force_roll_over(ra_log_wal),
    timer:sleep(200),
    ra_log_segment_writer:await(ra_log_segment_writer),
    timer:sleep(200),
    Weigh = fun(Pid) ->
        garbage_collect(Pid),
        {_, Info} = process_info(Pid, garbage_collection_info),
        8 * proplists:get_value(recent_size, Info)
    end,
    Queues = rabbit_amqqueue:list_by_type(rabbit_quorum_queue),
    lists:sum([Weigh(whereis(element(1, amqqueue:get_pid(Queue)))) || Queue <- Queues]).
"""


class Sized(Contender):
    app = "benchmarks.sizing.app"


@dataclass(frozen=True)
class Case:
    """`setup` reaches the app. With a `rate`, jobs are sent one by one, and otherwise in bulk."""

    title: str
    count: int
    setup: dict[str, Any] = field(default_factory=dict)
    rate: float = 0


def flowing(track: Track, case: Case, count: int) -> Figures:
    """The cost of each job from its send to its ack, while a worker takes the jobs as they come."""
    runs_each = case.setup.get("groups", 1)
    with track.trial(Sized("jobs"), "sized", **case.setup) as trial, trial.worker() as worker:
        worker.process.wait_for_log("Worker ready")
        trial.produce(send, -STEP, 0, 0).result()
        first = worker.run_until(STEP * runs_each)
        log_before, before, started = _log_counters(track), _usage(track), time.monotonic()
        producer_cpu = trial.produce(send, 0, count, case.rate).result()
        last = worker.run_until((STEP + count) * runs_each)
        time.sleep(0.1)  # For the last acks.
        after, log_after = _usage(track), _log_counters(track)
    totals = {name: after[name] - before[name] for name in before}
    totals |= {name: log_after[name] - log_before[name] for name in log_before}
    totals |= {"producer_cpu": producer_cpu * 1e6, "worker_cpu": (last.cpu - first.cpu) * 1e6}
    return {name: total / count for name, total in totals.items()} | {"rate": count / (last.time - started)}


def resting(track: Track, case: Case, count: int) -> Figures:
    """The disk and the broker's memory that each message takes while it waits."""
    with track.trial(Sized("jobs"), "sized", **case.setup) as trial:
        _leave(track, trial, -STEP, 0)
        before = _footprint(track)
        _leave(track, trial, 0, count)
        after = _footprint(track)
    return {name: (after[name] - before[name]) / count for name in before}


def send(app: ModuleType, setup: dict[str, Any], start: int, stop: int, rate: float) -> float:
    """Runs in the producer's process, and returns its CPU seconds."""
    cpu, began = time.process_time(), time.monotonic()
    if rate:
        for number in range(start, stop):
            time.sleep(max(0, began + (number - start) / rate - time.monotonic()))
            app.send(number)
    else:
        app.send(start)  # It connects and declares.
        # The delay queues get what is left of a delay, so a job that queues up here would take other hops.
        step = 100 if "delay" in setup else stop - start
        for first in range(start + 1, stop, step):
            with jobs.bulk():
                for number in range(first, min(first + step, stop)):
                    app.send(number)
    return time.process_time() - cpu


def _leave(track: Track, trial: Trial, start: int, stop: int) -> None:
    trial.produce(send, start, stop, 0).result()
    if trial.setup.get("dies"):
        with trial.worker() as worker:
            worker.run_until(stop - start)
            worker.process.stop()


def _processes(server: Server) -> list[psutil.Process]:
    return [root := psutil.Process(server.pid), *root.children(recursive=True)]


def _cpu(*servers: Server) -> float:
    return sum(sum(each.cpu_times()[:2]) for server in servers for each in _processes(server)) * 1e6


def _usage(track: Track) -> Figures:
    with redis.Redis.from_url(track.store.url) as client:
        redis_bytes = client.info("memory")["used_memory"]
    return {
        "broker_cpu": _cpu(*track.cluster.nodes),
        "disk_bytes": sum(each.io_counters().write_bytes for each in _processes(track.broker)),
        "redis_cpu": _cpu(track.store),
        "redis_bytes": redis_bytes,
    }


def _log_counters(track: Track) -> Figures:
    """The write-ahead log that all quorum queues of a node share. It syncs to disk once for each batch."""
    text = track.broker.ctl("eval", "ra_counters:overview(ra_log_wal).")
    counters = {name: int(value) for name, value in re.findall(r"(\w+) => (\d+)", text)}
    return {"entries": counters["writes"], "syncs": counters["batches"]}


def _footprint(track: Track) -> Figures:
    memory = int(track.broker.ctl("eval", _FLUSH_AND_WEIGH))
    disk = sum(path.stat().st_size for path in track.broker.directory.rglob("*.segment"))
    return {"disk": disk, "memory": memory}
