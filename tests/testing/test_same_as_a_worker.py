"""One contract, kept by the harness and by real servers with a real worker. Each test runs on both."""

import uuid
from datetime import UTC, datetime
from decimal import Decimal

import dramatiq
import pytest

import jobs
from support import wait_until

TASKS = """
    import asyncio, uuid
    from datetime import datetime
    from decimal import Decimal
    import dramatiq, jobs, ledger
    from jobs import FanOutReport

    class Hooks(dramatiq.Middleware):
        def before_process_message(self, broker, message):
            if message.actor_name == "watched":
                note(message.args[0], "before")

        def after_process_message(self, broker, message, *, result=None, exception=None):
            if message.actor_name == "watched":
                note(message.args[0], f"after {result}")

    broker = jobs.configure(middleware=[Hooks()])

    def note(tag, what=None):
        ledger.record(tag, what=what, at=broker.clock())

    @jobs.actor
    def plain(tag: str, what=None):
        note(tag, what)

    @jobs.actor
    def watched(tag: str):
        note(tag, "job")
        return 7

    @jobs.actor
    async def typed(tag: str, id: uuid.UUID, when: datetime, amount: Decimal):
        await asyncio.sleep(0)
        await plain.asend(tag, repr([id, when, amount]))

    @jobs.actor(max_retries=2, min_backoff="50ms", max_backoff="100ms", on_retry_exhausted="exhausted")
    def failing(tag: str):
        note(tag, jobs.current().attempt)
        raise ValueError(tag)

    @jobs.actor
    def exhausted(message, details):
        note(message["args"][0], details)

    @jobs.actor
    def rejecting(tag: str):
        raise jobs.Reject(tag)

    @jobs.actor(store_results=True)
    def add(a: int, b: int):
        return a + b

    @jobs.actor(queue_name="ordered", order_by="{key}", min_backoff="200ms", max_backoff="200ms")
    def ordered(tag: str, key: str, n: int):
        if (key, n, jobs.current().attempt) == ("a", 0, 1):
            raise ValueError
        note(tag, f"{key}{n}")

    jobs.queue("ordered", partitions=1)

    @jobs.actor(idempotency_key="{tag}{key}")
    def once(tag: str, key: str):
        note(tag, key)

    @jobs.actor(unique="{tag}")
    def single(tag: str, n: int):
        note(tag, n)

    @jobs.actor(rate_limit="10/s", max_retries=0)
    def limited(tag: str):
        note(tag)

    @jobs.actor
    def joined(tag: str, report: FanOutReport):
        note(tag, [report.results(), [each.reason for each in report.dead]])

    @jobs.aggregator(size=4, wait="10m", max_retries=0)
    def batch(items: list[tuple[str, int]]):
        if any(n == 3 for _, n in items):
            raise ValueError(items[0][0])
        for tag, n in items:
            note(tag, n)

    @jobs.subscriber("orders.*", group="all")
    def every_order(event: jobs.Event):
        note(event.body["tag"], f"all {event.body['amount']}")

    @jobs.subscriber("orders.#", group="big", where={"region": ["US"]},
                     where_body={"amount": [{"numeric": [">", 100]}]})
    def big_order(event: jobs.Event):
        note(event.body["tag"], f"big {event.body['amount']}")

    @jobs.subscriber("cache.cleared", broadcast=True)
    def cleared(event: jobs.Event):
        note(event.body, "cleared")
"""


class Rig:
    """All that differs between the two is how a test waits."""

    def __init__(self, app, harness):
        self.app, self.harness, self.tag = app, harness, uuid.uuid4().hex

    def until(self, condition):
        if self.harness:
            self.harness.run_all()
        wait_until(condition, 5 if self.harness else 30)

    def notes(self, count, field="what"):
        self.until(lambda: len(self.app.records(self.tag)) >= count)
        return [each[field] for each in self.app.records(self.tag)]

    def letter(self, id):
        self.until(lambda: jobs.dead.get(id, queue="default"))
        return jobs.dead.get(id, queue="default")


@pytest.fixture(scope="module")
def tasks(module_app):
    module_app.write(TASKS)
    module_app.worker()
    return module_app.load()


@pytest.fixture(params=["harness", "servers"])
def rig(request, module_app, tasks):
    if request.param == "servers":
        yield Rig(module_app, None)
    else:
        with jobs.testing.Harness() as harness:
            yield Rig(module_app, harness)


def test_typed_arguments_reach_an_async_job_that_sends_another(rig, tasks):
    values = [uuid.uuid4(), datetime(2030, 1, 2, tzinfo=UTC), Decimal("1.10")]
    tasks.typed.send(rig.tag, *values)
    assert rig.notes(1) == [repr(values)]
    with pytest.raises(jobs.InvalidJob):
        tasks.plain.send(rig.tag, object())


def test_middleware_surrounds_a_job(rig, tasks):
    tasks.watched.send(rig.tag)
    assert rig.notes(3) == ["before", "job", "after 7"]


def test_a_delay_is_never_early_and_overtakes_a_longer_one(rig, tasks):
    start = tasks.broker.clock()
    tasks.plain.with_options(delay="1h").send(rig.tag, "late")
    tasks.plain.with_options(delay="300ms").send(rig.tag, "soon")
    assert rig.notes(1)[0] == "soon"
    assert rig.notes(1, "at")[0] >= start + 0.299


def test_retries_run_out_into_a_dead_letter_that_can_be_replayed(rig, tasks):
    id = tasks.failing.send(rig.tag).message_id
    assert rig.notes(4) == [1, 2, 3, {"retries": 2, "max_retries": 2}]
    letter = rig.letter(id)
    assert (letter.reason, letter.error, letter.attempts) == ("error", f"ValueError: {rig.tag}", 3)
    assert jobs.dead.replay([id], queue="default").count == 1
    assert rig.notes(8)[4:7] == [1, 2, 3]


def test_rejected_and_ill_typed_jobs_are_dead_at_once(rig, tasks):
    rejected = tasks.rejecting.send(rig.tag)
    ill_typed = tasks.broker.enqueue(dramatiq.Message("default", "add", ("x", 1), {}, {}))
    assert [rig.letter(each.message_id).reason for each in (rejected, ill_typed)] == ["rejected", "schema"]


def test_a_pipeline_stores_its_result(rig, tasks):
    assert (tasks.add.message(1, 2) | tasks.add.message(4)).run().get_result(block=True, timeout=30_000) == 7


def test_order_holds_through_a_retry(rig, tasks):
    for n in range(3):
        tasks.ordered.send(rig.tag, "a", n)
    assert rig.notes(3) == ["a0", "a1", "a2"]


def test_an_idempotency_key_succeeds_once(rig, tasks):
    tasks.once.send(rig.tag, "a")
    rig.notes(1)
    assert jobs.gather([tasks.once.message(rig.tag, key) for key in "ab"], timeout="30s").complete
    assert rig.notes(2) == ["a", "b"]


def test_a_unique_job_drops_its_equals_and_a_fan_out_hears_of_it(rig, tasks):
    members = [tasks.single.with_options(delay="1s").message(rig.tag, n) for n in range(2)]
    jobs.fan_out(members, then=tasks.joined.message(rig.tag))
    assert rig.notes(2) == [0, [[None, None], ["dropped"]]]


def test_a_rate_limit_spreads_jobs_and_uses_no_retry(rig, tasks):
    start = tasks.broker.clock()
    for _ in range(4):
        tasks.limited.send(rig.tag)
    assert max(rig.notes(4, "at")) >= start + 0.29


def test_a_cancelled_job_never_runs_and_a_fan_out_hears_of_it(rig, tasks):
    member = tasks.plain.with_options(delay="1500ms").message(rig.tag, "ran")
    jobs.cancel(member.message_id)
    jobs.fan_out([member], then=tasks.joined.message(rig.tag))
    assert rig.notes(1) == [[[None], ["cancelled"]]]


def test_a_paused_queue_keeps_its_jobs_until_it_is_resumed(rig, tasks):
    jobs.pause("ordered")
    tasks.ordered.send(rig.tag, "b", 0)
    tasks.plain.with_options(delay="100ms").send(rig.tag, "other")
    assert rig.notes(1) == ["other"]
    jobs.resume("ordered")
    assert rig.notes(2) == ["other", "b0"]


def test_a_fan_out_reports_results_and_deaths(rig, tasks):
    jobs.fan_out([tasks.add.message(1, 1), tasks.rejecting.message("")], then=tasks.joined.message(rig.tag))
    assert rig.notes(1) == [[[2, None], ["rejected"]]]


def test_gather_leaves_out_what_is_late(rig, tasks):
    answers = jobs.gather([tasks.add.with_options(delay="1h").message(0, 0)], timeout="100ms")
    assert (answers, answers.missing) == ([None], [0])
    assert jobs.gather([tasks.add.message(n, n) for n in range(3)], timeout="30s") == [0, 2, 4]


def test_an_aggregator_singles_out_a_bad_item(rig, tasks):
    sent = [tasks.batch.send((rig.tag, n)) for n in range(4)]
    assert sorted(rig.notes(3)) == [0, 1, 2]
    assert rig.letter(sent[3].message_id).reason == "error"


def test_events_reach_the_groups_whose_filters_match(rig, tasks):
    for region, amount in [("EU", 500), ("US", 5), ("US", 200)]:
        jobs.publish("orders.created", {"tag": rig.tag, "amount": amount}, attributes={"region": region})
    jobs.publish("nobody.listens", {})
    jobs.publish("cache.cleared", rig.tag, delay="100ms")
    assert sorted(rig.notes(5)) == ["all 200", "all 5", "all 500", "big 200", "cleared"]


def test_a_listener_hears_events(rig, tasks):
    heard = []
    with jobs.listen("*.failed", heard.append):
        jobs.publish("payment.failed", rig.tag)
        rig.until(lambda: heard)
    assert heard[0].body == rig.tag
