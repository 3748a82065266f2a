"""Bugs to plant in the product, from outside it, to show that the checker would notice them."""

import uuid
from collections.abc import Iterable
from typing import Any


def early_ack() -> None:
    from jobs.backends.rabbitmq.acks import Unacked

    receive = Unacked.receive

    def receive_and_ack(*arguments: Any) -> Any:
        delivery = receive(*arguments)
        delivery.complete()
        return delivery

    Unacked.receive = receive_and_ack


def no_order() -> None:
    from jobs.execution.ordering import OrderedJobs

    OrderedJobs._key = lambda ordering, job: job


def no_inbox() -> None:
    from jobs.contrib.sqlalchemy import inbox

    records_for = inbox.records_for
    inbox.records_for = lambda key: records_for(uuid.uuid4())


BUGS = {"early-ack": early_ack, "no-order": no_order, "no-inbox": no_inbox}


def apply(names: Iterable[str]) -> None:
    for name in names:
        BUGS[name]()
