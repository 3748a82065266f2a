"""Run the shop on a real RabbitMQ and Redis of its own, print what happens, and exit."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

import shop
from workflows import orders

import jobs
from jobs.dev.servers import RabbitMQ, Redis

JOBSCTL = [sys.executable, "-m", "jobs"]


class Worker:
    """A real worker process, and the lines that its jobs print."""

    def __init__(self, log):
        self.lines = SimpleQueue()
        self.process = subprocess.Popen(
            [*JOBSCTL, "worker", "shop", "workflows.orders", "--processes", "1", "--threads", "1"],
            cwd=Path(__file__).parent,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        Thread(target=lambda: [self.lines.put(line) for line in self.process.stdout], daemon=True).start()

    def show_until(self, *texts):
        missing = set(texts)
        while missing:
            line = self.lines.get(timeout=60)
            print(f"  {line}", end="")
            missing -= {text for text in missing if text in line}


def wait_for_letter(message_id):
    for _ in range(300):
        if letter := jobs.dead.get(message_id):
            return letter
        time.sleep(0.1)
    raise TimeoutError("The job did not go dead.")


def run_workflows(worker):
    print(
        "\nStarting two runs of a workflow. Each takes the payment, and waits up to three days for approval."
    )
    good, bad = (orders.fulfil.with_options(id=f"order-{n}").start(n, Decimal("40.00")) for n in (4, 5))
    worker.show_until("Order 4: took", "Order 5: took")

    print("\nApproving both. One has a bad postcode, so it fails and its payment is undone.")
    jobs.signal(good.id, "approval", {"parcels": ["10115", "80331"]})
    jobs.signal(bad.id, "approval", {"parcels": ["1O115"]})
    worker.show_until("Order 4: shipped", "Order 5: refunded")
    print(f"  The first gave {good.result(timeout='1m')!r}. This is the record of the second:\n", flush=True)
    with suppress(jobs.RunFailed):
        bad.result(timeout="1m")
    subprocess.run([*JOBSCTL, "workflows", "show", bad.id], check=True)


def run_shop(log):
    print("\nSending jobs, with no worker running yet. Each send returns once RabbitMQ has stored it.")
    shop.send_receipt.send(1, Decimal("19.90"))
    shop.call_webhook.send(1)
    shop.charge.send(1, Decimal("19.90"))
    shop.charge.send(1, Decimal("19.90"))  # A double click.
    label = shop.print_label.send(1, "1O115")

    print("\nStarting a worker. The webhook is flaky, and the charge was sent twice.")
    worker = Worker(log)
    try:
        worker.show_until("Receipt", "Charged", "delivered")

        print("\nPublishing two orders as events. One group gets both, and one filters by the total.")
        jobs.publish("orders.created", {"order": 2, "total": 40})
        jobs.publish("orders.created", {"order": 3, "total": 2500})
        worker.show_until("reserved for order 2", "reserved for order 3", "review")

        print("\nSending a reminder with a delay of 2 s. It waits in the broker.")
        sent = time.monotonic()
        shop.remind.with_options(delay="2s").send(1)
        worker.show_until("Reminder")
        print(f"  It ran after {time.monotonic() - sent:.1f} s.")

        print("\nOne job has used up its retries:")
        letter = wait_for_letter(label.message_id)
        print(
            f"  {letter.actor}{tuple(letter.args)} is dead after {letter.attempts} attempts. {letter.error}"
        )

        print("\nReplaying it with a corrected postcode.")
        jobs.dead.replay(letter.id, args=[1, "10115"])
        worker.show_until("Label")
        run_workflows(worker)
    finally:
        worker.process.terminate()
        worker.process.wait()


def main():
    print("Starting RabbitMQ and Redis on loopback.")
    with (
        tempfile.TemporaryDirectory() as directory,
        RabbitMQ(Path(directory, "rabbitmq")) as rabbitmq,
        Redis(Path(directory, "redis")) as redis,
        open(Path(directory, "worker.log"), "w+") as log,
    ):
        os.environ.update(JOBS_BROKER_URL=rabbitmq.url, JOBS_REDIS_URL=redis.url, JOBS_NAMESPACE="demo")
        os.environ["JOBS_DATABASE_URL"] = f"sqlite:///{directory}/jobs.db"
        broker = jobs.configure()
        try:
            run_shop(log)
        except Exception:
            print(f"The worker's log:\n{Path(log.name).read_text()}", file=sys.stderr)
            raise
        finally:
            broker.close()
    print("\nDone. To try it by hand, with the dashboard: cd examples && ../.venv/bin/jobsctl dev shop")


if __name__ == "__main__":
    main()
