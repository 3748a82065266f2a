"""What the inbox records of the running job."""

from __future__ import annotations

import hashlib

from jobs.core.errors import Error
from jobs.core.job import running_job

_LONGEST_KEY = 255


def record_for(key: object = None) -> dict[str, str]:
    """The values of the two columns under the unique constraint."""
    job = running_job()
    if job is None:
        raise Error("The inbox works only inside a job. Send the job instead of calling its function.")
    if key is None:
        key = job.options.get("idempotency_key") or job.identity.removeprefix(f"{job.queue.name}:")
    return {"actor": job.actor_name, "idempotency_key": _storable(str(key))}


def _storable(key: str) -> str:
    """Different keys stay different, whatever their length or characters."""
    if len(key) <= _LONGEST_KEY and key.isprintable() and not key.startswith("sha256:"):
        return key
    return "sha256:" + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
