"""The only module that uses undocumented members of Django's connections: to hold sends until the commit.

Plain `on_commit()` falls short three ways: a callback that raises cancels the later ones, each send would wait
for its own confirm, and `savepoint_rollback()` would go unnoticed. So the list is kept in this order:

    a _Stretch for each run of sends, newest first | publish | the application's callbacks

A failure is raised only when the whole list has run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jobs.client.sender import Send

Deliver = Callable[[Sequence[Send]], Exception | None]


@dataclass(eq=False)
class _Held:
    send: Send
    commits_to_go: int  # One for each database that had a transaction open.


@dataclass(frozen=True)
class _SavepointsUpTo:
    """Django drops a callback if its savepoints contain the one rolled back to. Their names end in a count."""

    count: int

    def __contains__(self, name: str) -> bool:
        return int(name.rpartition("_x")[2]) <= self.count


@dataclass(eq=False)
class _Commit:
    deliver: Deliver
    stretches: list[list[_Held]] = field(default_factory=list)
    error: Exception | None = None

    def publish(self) -> None:
        survivors = [held for stretch in reversed(self.stretches) for held in stretch]
        self.stretches.clear()
        for held in survivors:
            held.commits_to_go -= 1
        self.error = self.deliver([held.send for held in survivors if held.commits_to_go == 0])

    def report(self) -> None:
        if self.error is not None:
            raise self.error


@dataclass(eq=False)
class _Stretch:
    """Sends with no savepoint between them. It is called only if they were not rolled back."""

    commit: _Commit
    held: list[_Held]

    def __call__(self) -> None:
        self.commit.stretches.append(self.held)


class _Rehearsed(_Stretch):
    """TestCase never commits. Its `captureOnCommitCallbacks`, the test kit, or both may call this."""

    def __call__(self) -> None:
        if self.held:
            self.commit.stretches, self.held = [self.held], []
            self.commit.publish()
            self.commit.report()


def hold(send: Send, open_connections: Sequence[Any], deliver: Deliver) -> None:
    """Deliver the send once all these connections have committed."""
    held = _Held(send, len(open_connections))
    for connection in open_connections:
        savepoints = _SavepointsUpTo(connection.savepoint_state)
        if any(block._from_testcase for block in connection.atomic_blocks):
            connection.run_on_commit.append((savepoints, _Rehearsed(_Commit(deliver), [held]), False))
        else:
            _add(connection, savepoints, held, deliver)


def rehearse_commit(connection: Any) -> None:
    for _, callback, _ in list(connection.run_on_commit):
        if isinstance(callback, _Rehearsed):
            callback()


def in_own_transaction(connection: Any) -> bool:
    """Whether the application has a block open. Those of TestCase do not count."""
    return any(not block._from_testcase for block in connection.atomic_blocks)


def _add(connection: Any, savepoints: _SavepointsUpTo, held: _Held, deliver: Deliver) -> None:
    callbacks = connection.run_on_commit
    first = callbacks[0][1] if callbacks else None
    commit = first.commit if isinstance(first, _Stretch) else getattr(first, "__self__", None)
    if not isinstance(commit, _Commit):
        commit = _Commit(deliver)
        callbacks.insert(0, (set(), commit.publish, False))
        _report_last(connection, commit)
    if isinstance(first, _Stretch) and callbacks[0][0] == savepoints:
        first.held.append(held)
    else:
        callbacks.insert(0, (savepoints, _Stretch(commit, [held]), False))


def _report_last(connection: Any, commit: _Commit) -> None:
    """No place in the list is sure to stay the last, so this stands in, once, for the method that runs it."""

    def run_callbacks() -> None:
        del connection.run_and_clear_commit_hooks
        connection.run_and_clear_commit_hooks()
        commit.report()

    connection.run_and_clear_commit_hooks = run_callbacks


def check_before_next_query(connection: Any) -> None:
    """Whatever CONN_HEALTH_CHECKS says."""
    connection.health_check_enabled, connection.health_check_done = True, False
