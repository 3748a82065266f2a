"""A module written for stock Dramatiq runs under our worker. Only the line that sets the broker is ours."""

import dramatiq
import pytest
from dramatiq.results import ResultFailure

import jobs
from support import wait_until

TASKS = """
    import asyncio, threading, time
    import dramatiq, jobs, ledger
    from dramatiq.middleware import AsyncIO, CurrentMessage, GroupCallbacks, SkipMessage, TimeLimitExceeded
    from dramatiq.rate_limits import ConcurrentRateLimiter, backends
    from dramatiq.results import Results
    from dramatiq.results.backends import RedisBackend

    broker = jobs.configure()
    URL = broker.settings.redis_url
    limits = backends.RedisBackend(url=URL)
    local = threading.local()

    class Watcher(dramatiq.Middleware):
        actor_options = {"watched"}

        def note(self, broker, message, what):
            if broker.get_actor(message.actor_name).options.get("watched"):
                ledger.record(message.message_id, what=what)

        def after_worker_boot(self, broker, worker):
            ledger.record("booted", threads=worker.worker_threads)

        def after_worker_thread_boot(self, broker, thread):
            local.booted = True

        def before_enqueue(self, broker, message, delay):
            message.options.setdefault("tenant", "acme")

        def before_process_message(self, broker, message):
            self.note(broker, message, "before")
            local.tenant = message.options["tenant"]
            message.options["seen"] = message.options.get("seen", 0) + 1
            if message.args == ("skip",):
                raise SkipMessage
            if message.args == ("broken hook",) and message.options["seen"] == 1:
                raise RuntimeError

        def after_process_message(self, broker, message, *, result=None, exception=None):
            self.note(broker, message, f"after {result} {exception!r}")

        def after_skip_message(self, broker, message):
            self.note(broker, message, "skipped")

        def after_ack(self, broker, message):
            self.note(broker, message, "ack")

        def after_nack(self, broker, message):
            self.note(broker, message, "nack")

    for each in [Watcher(), CurrentMessage(), AsyncIO(), GroupCallbacks(limits)]:
        broker.add_middleware(each)
    broker.add_middleware(Results(backend=RedisBackend(url=URL)))

    @dramatiq.actor(watched=True, max_retries=1, min_backoff=10, max_backoff=10)
    def watched(how):
        if how == "fail":
            raise ValueError(how)
        return how

    @dramatiq.actor(store_results=True, min_backoff=10, max_backoff=10)
    def introspect():
        message = CurrentMessage.get_current_message()
        if not message.options.get("retries"):
            raise ValueError
        return [message.message_id, message.options["seen"], local.tenant, local.booted]

    @dramatiq.actor(store_results=True)
    async def own_id():
        await asyncio.sleep(0.01)
        return CurrentMessage.get_current_message().message_id

    @dramatiq.actor(store_results=True, max_retries=0)
    def divide(a, b):
        return a // b

    @dramatiq.actor(store_results=True)
    def annotated(n: int):
        return n

    @dramatiq.actor(store_results=True, max_retries=0, time_limit=100)
    def endless():
        try:
            while True:
                time.sleep(0.01)
        except TimeLimitExceeded:
            return "interrupted"

    @dramatiq.actor(store_results=True, max_retries=0)
    def exclusive(key):
        with ConcurrentRateLimiter(limits, key, limit=1).acquire():
            return "ran"

    @dramatiq.actor(min_backoff=1, max_backoff=1)
    def stubborn():
        if CurrentMessage.get_current_message().options.get("retries", 0) < 7:
            raise dramatiq.Retry(delay=0)
        ledger.record("stubborn")

    @dramatiq.actor(store_results=True, throws=LookupError)
    def expected():
        raise KeyError("foreseen")

    @dramatiq.actor
    def note(*args):
        ledger.record("note", args=args)

    @dramatiq.actor
    def callback(message, outcome):
        ledger.record(message["message_id"], what=outcome)

    class Greeter(dramatiq.GenericActor):
        class Meta:
            queue_name = "greetings"
            store_results = True

        def perform(self, name):
            return f"Hello, {name}"
"""


@pytest.fixture(scope="module")
def tasks(module_app):
    module_app.write(TASKS)
    module_app.worker("--threads", "4")
    return module_app.load()


def result(sent):
    return sent.get_result(block=True, timeout=30_000)


def notes(app, message, count):
    return [each["what"] for each in app.wait_for(message.message_id, count)]


def test_middleware_sees_the_worker_boot(module_app, tasks):
    assert module_app.wait_for("booted")[0]["threads"] == 4


@pytest.mark.parametrize(
    ("how", "hooks"),
    [
        ("fine", ["before", "after fine None", "ack"]),
        ("skip", ["before", "skipped", "ack"]),
        ("fail", [*["before", "after None ValueError('fail')"] * 2, "ack", "nack"]),
    ],
)
def test_middleware_sees_each_hook(module_app, tasks, how, hooks):
    seen = notes(module_app, tasks.watched.send(how), len(hooks))
    # The ack of one attempt may be noted after the next has begun.
    assert sorted(seen, key=lambda hook: {"ack": 1, "nack": 2}.get(hook, 0)) == hooks


def test_a_job_does_not_run_without_its_before_hook(module_app, tasks):
    seen = notes(module_app, tasks.watched.send("broken hook"), 6)
    assert [hook for hook in seen if hook.startswith("after")] == [
        "after None RuntimeError()",
        "after broken hook None",
    ]


def test_current_message_thread_locals_and_changed_options_reach_a_retry(tasks):
    message = tasks.introspect.send()
    assert result(message) == [message.message_id, 2, "acme", True]


def test_async_actors_each_see_their_own_message(tasks):
    messages = [tasks.own_id.send() for _ in range(20)]
    assert list(map(result, messages)) == [message.message_id for message in messages]


def test_a_failure_is_a_result_too(tasks):
    with pytest.raises(ResultFailure, match="ZeroDivisionError"):
        result(tasks.divide.send(1, 0))


def test_an_expired_job_has_dramatiqs_result(tasks):
    with pytest.raises(ResultFailure, match="SkipMessage: Message age limit exceeded"):
        result(tasks.divide.send_with_options(args=(1, 1), max_age=1, delay=2))


def test_an_expected_exception_is_not_logged_as_an_error(module_app, tasks):
    with pytest.raises(ResultFailure, match="KeyError"):
        result(tasks.expected.send())
    log = module_app.processes[0].log
    assert ["INFO" in line for line in log.splitlines() if "foreseen" in line] == [True]


def test_dramatiqs_own_ways_to_consume_name_ours(tasks):
    with pytest.raises(jobs.ConfigError, match="jobsctl worker"):
        tasks.broker.consume("default")
    with pytest.raises(jobs.ConfigError, match="Harness"):
        tasks.broker.join("default", fail_fast=True)


def test_annotations_of_a_dramatiq_actor_are_not_checked(tasks):
    assert result(tasks.annotated.send("7")) == "7"


def test_a_pipeline_hands_on_its_results(tasks):
    divide = tasks.divide
    ignoring = divide.message_with_options(args=(100, 5), pipe_ignore=True)
    pipe = (divide.message(12, 2) | divide.message(18) | ignoring | divide.message(40)).run(delay=10)
    assert list(pipe.get_results(block=True, timeout=30_000)) == [6, 3, 20, 2]
    assert pipe.completed


def test_a_group_gives_its_results_and_calls_back(module_app, tasks):
    divide = tasks.divide.message
    group = dramatiq.group([divide(6, 3), divide(6, 2) | divide(30), divide(6, 1)])
    group.add_completion_callback(tasks.note.message("group"))
    assert list(group.run().get_results(block=True, timeout=30_000)) == [2, 10, 6]
    assert len(module_app.wait_for("note", args=["group"])) == 1


def test_callbacks_get_the_message_and_how_it_ended(module_app, tasks):
    good, bad = (
        tasks.divide.send_with_options(args=(6, n), on_success=tasks.callback, on_failure=tasks.callback)
        for n in (3, 0)
    )
    assert notes(module_app, good, 1) == [2]
    assert notes(module_app, bad, 1)[0]["type"] == "ZeroDivisionError"


def test_a_time_limit_can_be_caught(tasks):
    assert result(tasks.endless.send()) == "interrupted"


def test_dramatiqs_rate_limiters_use_no_retry(tasks):
    with dramatiq.rate_limits.ConcurrentRateLimiter(tasks.limits, "module:mutex", limit=1).acquire():
        message = tasks.exclusive.send("module:mutex")
        wait_until(lambda: jobs.lag("default").throttled)
    assert result(message) == "ran"


def test_a_dramatiq_actor_keeps_its_default_of_more_than_five_retries(module_app, tasks):
    tasks.stubborn.send()
    assert module_app.wait_for("stubborn")


def test_a_generic_actor_runs(tasks):
    assert result(tasks.Greeter.send("Ada")) == "Hello, Ada"


def test_stock_dramatiq_reads_our_messages_and_we_read_its(module_app, tasks):
    message = tasks.divide.message_with_options(args=(9, 3), tenant="acme")
    module_app.publish_raw("default", message.encode())
    assert result(message) == 3
    sent = jobs.send("elsewhere", [1], queue_name="unserved")
    with module_app.channel() as channel:
        *_, body = channel.basic_get("module.unserved", auto_ack=True)
    assert dramatiq.Message.decode(body) == sent


def test_a_broker_of_the_applications_own_is_refused_with_the_fix(module_app):
    module_app.write(
        "import dramatiq, dramatiq.brokers.stub as stub; dramatiq.set_broker(stub.StubBroker())", "stock"
    )
    done = module_app.cli("declare", "stock")
    assert (done.returncode, "with jobs.configure(...)" in done.stderr) == (1, True)
