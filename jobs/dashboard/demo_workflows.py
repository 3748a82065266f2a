"""The playground's workflows. A worker imports this module, and the dashboard's own process never does."""

from __future__ import annotations

import time
import uuid
from functools import partial

import jobs
from jobs.dashboard.demo_actors import SECONDS, WORKFLOW_QUEUE

_step = partial(jobs.actor, queue_name=WORKFLOW_QUEUE, max_retries=2, min_backoff="200ms", max_backoff="1s")


@_step(actor_name="playground_charge")
def charge(cents: int) -> dict[str, int]:
    time.sleep(SECONDS)
    if jobs.current().attempt == 1:
        raise ConnectionError("The bank did not answer")
    return {"charged": cents}


@_step(actor_name="playground_refund")
def refund(cents: int) -> None:
    time.sleep(SECONDS)


@_step(actor_name="playground_pack")
def pack(item: str) -> str:
    time.sleep(SECONDS)
    if item == "piano":
        raise jobs.Reject("A piano fits no parcel")
    return f"A parcel with a {item}"


@jobs.workflow(name="playground_shipment", queue_name=WORKFLOW_QUEUE, retention="1d")
def shipment(flow: jobs.Flow, items: list[str]) -> list[str]:
    return flow.all([pack.message(item) for item in items])


@jobs.workflow(name="playground_order", queue_name=WORKFLOW_QUEUE, retention="1d")
def order(flow: jobs.Flow, cents: int, items: list[str]) -> list[str]:
    flow.run(charge, cents)
    flow.undo_with(refund, cents)
    if cents > 10_000:
        flow.wait_for("approval", timeout="3d")
    flow.sleep("500ms")
    return flow.run(shipment, items)


@jobs.actor(actor_name="playground_orders", queue_name=WORKFLOW_QUEUE)
def place_orders() -> None:
    """One ends well, one waits for its approval, and one fails and is refunded."""
    for cents, items in [(1990, ["book", "pen"]), (64_900, ["phone"]), (9900, ["stool", "piano"])]:
        order.with_options(id=f"playground-{items[-1]}-{uuid.uuid4().hex[:6]}").start(cents, items)
