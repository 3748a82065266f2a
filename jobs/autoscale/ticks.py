"""Only workers send a schedule's ticks and advance runs, so a pool that may be empty must have one by then."""

import logging

from msgspec.structs import replace

from jobs.app.broker import Broker
from jobs.core.errors import DatabaseUnavailable
from jobs.core.logs import OutageLog
from jobs.inspection import QueueStatus, Snapshot, snapshot

log = logging.getLogger("jobs.autoscale")


class WithTicks:
    """Reads snapshots in which a queue has a ready job while a tick or a run is due within `ahead` seconds."""

    def __init__(self, broker: Broker, queues: list[str] | None, ahead: float) -> None:
        self._database, self._queues, self._ahead = broker.database, queues, ahead
        self._outage = OutageLog(
            log, "No worker is started for a schedule or a run. %s", "Schedules and runs count again."
        )

    def __call__(self) -> Snapshot:
        due, taken = self._due(), snapshot(self._queues)
        unseen = due - {queue.name for queue in taken.queues} if self._queues is None else ()
        queues = [*taken.queues, *(QueueStatus(name=name, ready=0, consumers=0, dead=0) for name in unseen)]
        return replace(taken, queues=[replace(q, ready=q.ready or int(q.name in due)) for q in queues])

    def _due(self) -> set[str]:
        from jobs.database import runs, schedules

        try:
            due = schedules.queues_due(self._database, self._ahead)
            due |= runs.queues_due(self._database, self._ahead)
        except DatabaseUnavailable as error:
            self._outage.note(error)
            return set()
        self._outage.note(None)
        return due
