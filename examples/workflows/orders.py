"""An order that is charged, waits up to three days for approval, ships, and is refunded if that fails.

In this directory, run `jobsctl dev orders`. In a second terminal, with the `export` that it prints:

    python orders.py 7
    jobsctl workflows signal order-7 approval '{"parcels": ["10115", "80331"]}'
    jobsctl workflows show order-7

A postcode with a letter in it fails the order.
"""

import sys
from dataclasses import dataclass
from decimal import Decimal

import jobs


@dataclass
class Payment:
    order: int
    total: Decimal
    reference: str


@jobs.actor(queue_name="payments")
def take_payment(order: int, total: Decimal) -> Payment:
    print(f"Order {order}: took {total} EUR")
    # A payment provider would get this key, and so charge once even if the step ran twice.
    return Payment(order, total, jobs.current().idempotency_key)


@jobs.actor(queue_name="payments")
def refund(payment: Payment) -> None:
    print(f"Order {payment.order}: refunded {payment.total} EUR")


@jobs.actor(throws=ValueError)
def label_parcel(order: int, postcode: str) -> str:
    if not postcode.isdigit():
        raise ValueError(f"{postcode!r} is not a postcode.")
    return f"{order}-{postcode}"


@jobs.actor
def ship(order: int, labels: list[str]) -> str:
    print(f"Order {order}: shipped {len(labels)} parcels")
    return f"shipment-{order}"


@jobs.workflow
def fulfil(flow: jobs.Flow, order: int, total: Decimal) -> str:
    payment = flow.run(take_payment, order, total)
    flow.undo_with(refund, payment)
    approval = flow.wait_for("approval", timeout="3d")
    labels = flow.all([label_parcel.message(order, postcode) for postcode in approval["parcels"]])
    return flow.run(ship, order, labels)


if __name__ == "__main__":
    number = int(sys.argv[1])
    print(fulfil.with_options(id=f"order-{number}").start(number, Decimal("19.90")).id)
