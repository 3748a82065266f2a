"""Under any decorator, a job is done only if its body has run."""

import asyncio
import functools
import threading
from uuid import UUID, uuid4

import dramatiq
import pytest

import jobs


def passing(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def unnamed(function):
    return lambda value: function(value)


def forgetful(function):
    @functools.wraps(function)
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def running(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        coroutine = function(*args, **kwargs)
        return asyncio.run(coroutine)

    return wrapper


class Lazy:
    """It runs nothing until it is awaited, and is no coroutine."""

    def __init__(self, call):
        self.call = call

    def __await__(self):
        return self.call().__await__()


def lazy(function):
    return functools.wraps(function)(lambda value: Lazy(functools.partial(function, value)))


class Callable:
    def __init__(self, function):
        self.function = function

    async def __call__(self, value):
        return await self.function(value)


def as_actor(function, **options):
    return jobs.actor(function, actor_name="task", **options).send


def as_dramatiq_actor(function, **options):
    jobs.configure()
    return dramatiq.actor(function, actor_name="task", **options).send


def as_aggregator(function, **options):
    return jobs.aggregator(function, actor_name="task", **options).send


def as_subscriber(function, **options):
    jobs.subscriber("things", group="all", actor_name="task", **options)(function)
    return functools.partial(jobs.publish, "things")


KINDS = [as_actor, as_dramatiq_actor, as_aggregator, as_subscriber]


@pytest.mark.parametrize("declare", KINDS)
@pytest.mark.parametrize("decorator", [passing, unnamed, forgetful, running, lazy, Callable])
def test_a_decorated_async_body_runs_and_its_error_fails_the_job(harness, declare, decorator):
    calls = []

    async def body(value):
        await asyncio.sleep(0)
        calls.append(value)
        if len(calls) == 1:
            raise KeyError("first")

    send = declare(decorator(body), idempotency_key=lambda *args: "one")
    send(1)
    failed = harness.drain()
    assert (failed.retried, type(failed.errors[0])) == (1, KeyError)
    send(1)
    ran = harness.run_all()
    assert (len(calls), ran.succeeded, ran.skipped) == (2, 1, 1)


def generator(value):
    yield


async def async_generator(value):
    yield


@pytest.mark.parametrize("declare", KINDS)
@pytest.mark.parametrize("body", [generator, async_generator])
def test_a_generator_that_was_only_made_is_never_done_and_spends_no_key(harness, declare, body):
    send = declare(passing(body), idempotency_key=lambda *args: "one", max_retries=0)
    for _ in range(2):
        send(1)
        ran = harness.run_all()
        assert (ran.dead, ran.skipped) == (1, 0)
        assert "ran none of its code" in str(ran.errors[0])


def test_a_body_that_ran_may_return_a_generator_expression(harness):
    as_actor(lambda value: (each for each in range(value)))(1)
    assert harness.drain().succeeded == 1


def test_a_decorator_that_runs_its_own_loop_keeps_its_thread(harness):
    @jobs.actor
    @running
    async def where():
        return threading.current_thread()

    where.send()
    assert harness.drain().runs[0].result is threading.current_thread()


class Session:
    pass


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, tenant="none", **kwargs):
        return tenant, function(*args, session=Session(), **kwargs)

    return wrapper


def session_first(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(Session(), *args, **kwargs))


@pytest.mark.parametrize("key", ["{x}", lambda x: x])
def test_a_decorator_may_pass_arguments_and_take_its_own(harness, key):
    @jobs.actor(idempotency_key=key)
    @with_session
    def save(x, session):
        return x, type(session)

    save.send(1)
    save.send(1)
    assert [run.result for run in harness.drain().runs] == [("none", (1, Session)), None]
    as_actor(with_session(lambda session: 2))(tenant="acme")
    assert harness.drain().runs[0].result == ("acme", 2)
    with pytest.raises(jobs.InvalidJob, match="unexpected keyword argument 'y'"):
        save.send(1, y=2)


def test_a_decorator_may_pass_the_first_argument(harness):
    @jobs.actor(idempotency_key="{id}")
    @session_first
    def save(session: Session, id: UUID, version: int):
        return id

    ids = [uuid4(), uuid4()]
    for id in ids:
        save.send(id, 1)
    assert [run.result for run in harness.drain().runs] == ids


@pytest.mark.parametrize("declare", [as_aggregator, as_subscriber])
def test_a_decorator_may_pass_arguments_to_other_kinds(harness, declare):
    declare(with_session(lambda value, session: None))(1)
    assert harness.drain().succeeded == 1


def test_a_decorator_may_pass_arguments_to_a_cron_job(harness):
    as_actor(with_session(lambda session: None), cron="* * * * *")
    harness.cron = True
    assert harness.run_for("61s").succeeded >= 1


def test_on_a_worker_they_are_async_jobs_and_need_no_thread(app):
    app.write("""
        import asyncio, functools, dramatiq, jobs, ledger
        jobs.configure()
        together = asyncio.Barrier(6)

        def logged(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                print(function.__name__)
                result = function(*args, **kwargs)
                return result
            return wrapper

        async def meet(value):
            await together.wait()
            ledger.record("met")

        ours = jobs.actor(logged(logged(meet)), actor_name="ours", idempotency_key="{value}")
        theirs = dramatiq.actor(logged(meet), actor_name="theirs")
        jobs.aggregator(logged(meet), actor_name="batch", size=1)
        jobs.subscriber("things", group="all", actor_name="heard")(logged(meet))
    """)
    tasks = app.load()
    app.worker("--threads", "1")
    for number in range(2):
        tasks.ours.send(number)
        tasks.theirs.send(number)
    jobs.send("batch", [1])
    jobs.publish("things", 1)
    assert len(app.wait_for("met", 6)) == 6


@pytest.mark.slow
def test_on_a_worker_with_no_async_actor_a_returned_coroutine_runs_within_the_time_limit(app):
    app.write("""
        import asyncio, jobs, ledger

        async def body(seconds):
            try:
                await asyncio.sleep(seconds)
                ledger.record("ran")
            except asyncio.CancelledError:
                ledger.record("cancelled")
                raise

        @jobs.actor(max_retries=0)
        def task(seconds):
            return body(seconds)
    """)
    app.worker()
    task = app.load().task
    task.send(0)
    app.wait_for("ran")
    task.send_with_options(args=(3600,), time_limit=1000)
    app.wait_for("cancelled")
    assert len(app.records("ran")) == 1


def session_prepended(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        args = Session(), *args
        return function(*args, **kwargs)

    return wrapper


def unannotated(session, order: UUID, version=1):
    return order


def annotated(session: Session, order: UUID, version=1):
    return order


@pytest.mark.parametrize(
    ("function", "key"),
    [
        (session_first(unannotated), "{order}"),
        (passing(session_first(unannotated)), lambda order, version: order),
        (session_first(annotated), "{order}"),
        (session_prepended(annotated), "{order}"),
    ],
)
def test_a_first_argument_from_a_decorator_shifts_no_key(harness, function, key):
    send, orders = as_actor(function, idempotency_key=key), [uuid4(), uuid4()]
    for order in orders:
        send(order, 2)
    assert [run.result for run in harness.drain().runs] == orders


def test_a_first_argument_from_a_decorator_shifts_no_key_of_a_dramatiq_actor(harness):
    send = as_dramatiq_actor(session_first(unannotated), idempotency_key="{order}")
    send("a", 2)
    send("b", 2)
    assert [run.result for run in harness.drain().runs] == ["a", "b"]


def test_a_decorator_may_convert_the_first_argument(harness):
    def save(order, version):
        return order, version

    def by_name(order, *args):
        loaded = f"order {order}"
        return save(loaded, *args)

    def by_position(*args):
        order, *args = args
        return save(f"order {order}", *args)

    def by_keyword(*args, **kwargs):
        return save(f"order {kwargs.pop('order')}", *args, **kwargs)

    for wrapper in (by_name, by_position):
        jobs.actor(actor_name=wrapper.__name__)(functools.wraps(save)(wrapper)).send(7, 2)
    jobs.actor(functools.wraps(save)(by_keyword)).send(order=7, version=2)
    assert [run.result for run in harness.drain().runs] == [("order 7", 2)] * 3


def test_a_fan_outs_report_takes_no_parameter_that_a_decorator_fills(harness):
    def first(session: Session, report: jobs.FanOutReport):
        return report.total

    jobs.fan_out([], then=jobs.actor(session_prepended(first)))
    jobs.fan_out(
        [], then=jobs.actor(with_session(lambda path, session: path), actor_name="last").message("a")
    )
    assert [run.result for run in harness.drain().runs] == [0, ("none", "a")]
