"""Version 1 of what is stored, byte for byte. These samples never change: every later release must open them."""

import jobs

JOB = (
    b'{"queue_name":"default","actor_name":"greet","args":["Ada"],"kwargs":{},"options":{},'
    b'"message_id":"0b0e4a3c-5d1f-4c59-9d55-0f5a8e1f7a11","message_timestamp":1798216806432}'
)
CARRY = '{"id":"0b0e4a3c-5d1f-4c59-9d55-0f5a8e1f7a11","timestamp":1798216806432,"options":{"retries":2}}'
STORY = (
    b'{"id":"0b0e4a3c-5d1f-4c59-9d55-0f5a8e1f7a11","queue":"default","reason":"error","actor":"greet",'
    b'"error":"OSError: full","traceback":"","attempts":6,"died_at":1798216900.0,"idempotency_key":null}'
)
QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 2147483647}
KEPT = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
WORK = {
    **QUORUM,
    **KEPT,
    "x-consumer-timeout": 31536000000,
    "x-dead-letter-exchange": "test:dead",
    "x-dead-letter-routing-key": "default",
}
QUEUES = {
    "test.default": WORK,
    "test.default:urgent": WORK,
    "test.default:partition.0": {**WORK, "x-single-active-consumer": True},
    "test.default:dead": QUORUM,
    "test:catalog": QUORUM,
    "test:parked": QUORUM,
    "test:delay.1": {**QUORUM, **KEPT, "x-message-ttl": 250, "x-dead-letter-exchange": "test:delay.0"},
}
TASKS = """
import jobs, ledger

jobs.queue("default", partitions=1)

@jobs.actor
def greet(name: str):
    ledger.record("greeted", name=name, attempt=jobs.current().attempt)
"""


def test_queues_jobs_and_dead_letters_of_version_1_open(app):
    app.write(TASKS)
    with app.channel() as channel:
        for name, arguments in QUEUES.items():
            channel.queue_declare(name, durable=True, arguments=arguments)
    app.publish_raw("default", JOB, headers={"x-jobs-carry": CARRY})
    app.publish_raw("default:dead", STORY + b"\n" + JOB, headers={"x-jobs-letter": 1})
    app.cli("declare", "tasks", check=True)
    app.worker()
    app.wait_for("greeted", name="Ada", attempt=3)

    app.configure()
    (letter,) = jobs.dead.search()
    assert (letter.error, letter.attempts, letter.args, letter.body) == ("OSError: full", 6, ["Ada"], JOB)
    jobs.dead.replay(letter.id)
    app.wait_for("greeted", name="Ada", attempt=1)
