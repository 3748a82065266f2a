"""What a look at the system gives. Times are in seconds, and None means unknown, never zero."""

from __future__ import annotations

from typing import Literal

import msgspec


class RunningJob(msgspec.Struct, frozen=True):
    id: str
    actor: str
    queue: str
    attempt: int
    started_at: float
    progress: float | None = None
    note: str = ""


class Worker(msgspec.Struct, frozen=True, kw_only=True):
    """One worker process, as of its last heartbeat."""

    id: str
    host: str
    pid: int
    parent_pid: int
    started_at: float
    seen_at: float = 0.0
    threads: int
    busy: int
    tasks: int = 0  # How many async jobs it may run at once.
    busy_tasks: int = 0
    connected: bool = True  # To RabbitMQ.
    draining: bool = False
    memory: int = 0
    queues: list[str] = []
    limited: list[str] = []  # Its queues that have an actor with a rate or concurrency limit.
    paused: list[str] = []
    running: dict[str, int] = {}
    prefetched: dict[str, int] = {}
    finished: dict[str, int] = {}  # Attempts since it started, by queue.
    jobs: list[RunningJob] = []  # The oldest first, and at most a hundred.
    alarm: str | None = None  # RabbitMQ's reason, while it blocks what this process publishes.


class QueueStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    exists: bool = True
    ready: int
    consumers: int
    dead: int | None
    partitions: list[int] = []
    hot_partitions: list[int] = []
    # The rest comes from Redis.
    running: int | None = None
    prefetched: int | None = None
    throttled: int | None = None
    paused: bool | None = None
    limited: bool | None = None
    workers: int | None = None
    finished: int | None = None
    run_seconds: float | None = None
    outcomes: dict[str, int] | None = None
    wait: float | None = None
    produced_rate: float | None = None
    delivered_rate: float | None = None
    error_rate: float | None = None


class Snapshot(msgspec.Struct, frozen=True, kw_only=True):
    at: float
    queues: list[QueueStatus]
    delayed: int
    parked: int
    workers: list[Worker] | None
    redis_error: str | None = None


class Finding(msgspec.Struct, frozen=True):
    """A problem needs an operator, and a note may not. `code` is for programs, and `text` for people."""

    level: Literal["problem", "note"]
    code: str
    text: str
    queue: str | None = None
