"""The servers of a race, and the trials that one contender at a time runs on them."""

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pika
import psutil
import redis

from benchmarks import NO_STATISTICS, ROOT
from benchmarks.race import sending
from benchmarks.race.contenders import Contender
from jobs.dev.process import free_port
from jobs.dev.servers import Cluster, Redis
from support import wait_until
from support.cleaning import management
from support.processes import Process

STEP = 50
WARM_UP_JOBS = 500
SPARE_JOBS = 2000  # The prefetch window is as full when the clock stops as when it starts.
STALLED_SECONDS = 60
_LIBRARIES = ["jobs", "dramatiq.brokers.rabbitmq", "celery.app.amqp", "taskiq_aio_pika", "repid"]

Figures = dict[str, float]


class Mark(NamedTuple):
    """Written by the process that runs the jobs, once `done` of them have finished."""

    done: int
    time: float
    cpu: float
    pid: int
    latency: float


class Worker:
    def __init__(self, process: Process, path: Path) -> None:
        self.process = process
        self._path = path
        self._read = 0
        self.marks: list[Mark] = []

    def run_until(self, done: int, seconds: float = float("inf")) -> Mark:
        """Wait for `done` jobs, or for `seconds` of work after the warm-up, and return the latest mark."""
        progress = time.monotonic()
        while True:
            if self._read_marks():
                progress, last = time.monotonic(), self.marks[-1]
                if last.done >= done or last.time - self.warm().time >= seconds:
                    return last
            if not self.process.running or time.monotonic() > progress + STALLED_SECONDS:
                raise RuntimeError(f"The worker stopped after {self.marks[-1:]}:\n{self.process.log[-3000:]}")
            time.sleep(0.05)

    def warm(self) -> Mark:
        """The mark that the clock starts at: the first start of a job that waits, or the end of warm-up."""
        started = (mark for mark in self.marks if mark.done == 0 or mark.done >= WARM_UP_JOBS)
        return next(started, self.marks[-1])

    def megabytes(self, *, files: bool = True) -> float:
        """The resident size, with or without mapped files such as libraries, which all processes share."""
        memory = psutil.Process(self.marks[-1].pid).memory_info()
        return (memory.rss - (0 if files else getattr(memory, "shared", 0))) / 1e6

    def _read_marks(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file.read().splitlines(keepends=True) if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        self.marks = sorted([*self.marks, *(Mark(*json.loads(line)) for line in lines)])
        return bool(lines)


@dataclass
class Trial:
    """One contender with one kind of job, on empty queues."""

    track: "Track"
    contender: Contender
    setup: dict[str, Any]

    def produce(self, action: Callable[..., Any], *args: Any) -> Future[Any]:
        return self.track.producers.submit(sending.run, self.contender.app, self.setup, action, *args)

    @contextmanager
    def worker(self, step: int = STEP) -> Iterator[Worker]:
        marks, log = self.track.directory / "marks", self.track.directory / "worker.log"
        marks.write_text("")
        log.write_text("")
        setup = json.dumps({**self.setup, "step": step, "marks": str(marks)})
        command = [sys.executable, *self.contender.worker(self.track.http_port)]
        env = {**os.environ, **self.contender.env, "RACE_SETUP": setup}
        process = Process(command, cwd=ROOT, env=env, log_path=log)
        try:
            yield Worker(process, marks)
        finally:
            process.kill()

    def drain(self, count: int, seconds: float = float("inf"), backlog: int = 0) -> Figures:
        """Start a worker on a backlog, and time it until `count` jobs are done or `seconds` have passed."""
        count = max(count - count % STEP, 2 * WARM_UP_JOBS)
        spare = SPARE_JOBS if self.setup["job"] != "wait" else 0
        self.produce(sending.fill, max(count + spare, backlog)).result()
        with self.worker() as worker:
            last, first = worker.run_until(count, seconds), worker.warm()
            done = last.done - first.done
            return {
                "rate": done / (last.time - first.time),
                "cpu": (last.cpu - first.cpu) / done * 1e6,
                "memory": worker.megabytes(),
                "heap": worker.megabytes(files=False),
            }

    def latency(self, count: int, rate: float = 100) -> Figures:
        unmeasured = 10
        with self.worker() as worker:
            self.produce(sending.send_at, [0]).result()
            worker.run_until(1)
            self.produce(sending.send_at, [n / rate for n in range(unmeasured + count)]).result()
            worker.run_until(1 + unmeasured + count)
        millis = [mark.latency * 1000 for mark in worker.marks[-count:]]
        cuts = statistics.quantiles(millis, n=100, method="inclusive")
        return {"p50": cuts[49], "p99": cuts[98]}

    def endure(self, count: int) -> Figures:
        """A worker's memory after a tenth of `count` jobs and after all, while a producer feeds it."""
        tenth = max(1, count // 10)
        with self.worker(step=tenth) as worker:
            sent = self.produce(sending.fill, 10 * tenth)
            sizes = []
            for part in range(1, 11):
                worker.run_until(part * tenth)
                sizes.append(worker.megabytes())
            sent.result()
        return {"early": sizes[0], "late": max(sizes[-5:])}


class Track:
    def __init__(
        self, directory: Path, cluster: Cluster, store: Redis, producers: ProcessPoolExecutor
    ) -> None:
        self.directory = directory
        self.cluster = cluster
        self.broker = cluster.nodes[0]
        self.store = store
        self.producers = producers
        self.http_port = free_port()

    @contextmanager
    def trial(self, contender: Contender, job: str, **shape: Any) -> Iterator[Trial]:
        contender = contender.for_job(job)
        if contender.library in ("pika", "repid"):  # These declare nothing themselves.
            with self.channel() as channel:
                channel.queue_declare(contender.library, durable=True, arguments={"x-queue-type": "quorum"})
        setup = {"url": self.broker.url, "redis_url": self.store.url, "job": job, **contender.setup, **shape}
        try:
            yield Trial(self, contender, setup)
        finally:
            self._clear()

    @contextmanager
    def channel(self) -> Iterator[Any]:
        with pika.BlockingConnection(pika.URLParameters(self.broker.url)) as connection:
            yield connection.channel()

    def queues(self) -> list[dict[str, Any]]:
        return list(management(self.broker, "queues"))

    def _clear(self) -> None:
        """Empty the queues, once the broker has taken back what a killed worker held."""
        wait_until(lambda: not management(self.broker, "connections"))
        with self.channel() as channel:
            for name in [queue["name"] for queue in self.queues() if queue["type"] == "quorum"]:
                wait_until(
                    lambda name=name: not channel.queue_declare(name, passive=True).method.consumer_count
                )
                if channel.queue_declare(name, passive=True).method.message_count:
                    channel.queue_purge(name)
        with redis.Redis.from_url(self.store.url) as client:
            client.flushall()


@contextmanager
def open_track(nodes: int = 1) -> Iterator[Track]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_LIBRARIES, sending.__name__])
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jobs-race-")))
        producers = stack.enter_context(ProcessPoolExecutor(1, context, max_tasks_per_child=1))
        cluster = Cluster(directory / "rabbitmq", nodes, management=True, config=NO_STATISTICS)
        store = Redis(directory / "redis")
        for server in (cluster, store):
            stack.callback(server.start().kill)
        yield Track(directory, cluster, store, producers)
