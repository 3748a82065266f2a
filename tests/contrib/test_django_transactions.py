"""Sends inside atomic(), without the outbox."""

import sys
import uuid

import pytest

from support import projects

TASKS = """
import jobs, ledger
from shop.models import Item

@jobs.actor
def note(tag: str, name: str):
    ledger.record(tag, name=name, seen=Item.objects.filter(name=tag).exists(), id=jobs.current().id)

@jobs.actor
def untyped(item):
    pass

@jobs.subscriber("shop.*", group="notes")
def heard(event):
    ledger.record(event.body, name="event")
"""
START = """
from contextlib import contextmanager
import dramatiq

class Spy(dramatiq.Middleware):
    def after_enqueue(self, broker, message, delay):
        stored.append(message.args[1])

stored = []
dramatiq.get_broker().add_middleware(Spy())

@contextmanager
def rolled_back(using=None):
    with pytest.raises(ZeroDivisionError), transaction.atomic(using):
        yield
        1 / 0
"""


@pytest.fixture(
    scope="module",
    params=[
        "postgresql",
        pytest.param("sqlite", marks=pytest.mark.slow),
        pytest.param("postgresql, Django 6", marks=pytest.mark.slow),
    ],
)
def project(request, module_app, tmp_path_factory):
    python = projects.second_python(module_app) if "6" in request.param else sys.executable
    directory = tmp_path_factory.mktemp("data")
    with projects.database(request.param, request, directory) as url:
        urls = {"default": url, "other": f"sqlite:///{directory}/other.sqlite3"}
        databases = {alias: projects.django_database(each) for alias, each in urls.items()}
        projects.django_project(module_app, TASKS, DATABASES=databases)
        with projects.shell(module_app, projects.DJANGO_START + START, python) as run:
            worker = projects.start_worker(module_app, python=python)
            yield run
            worker.kill()


@pytest.fixture
def tag():
    return uuid.uuid4().hex


@pytest.fixture
def run(project, tag):
    """In the project, `stored` lists the jobs that the broker has confirmed."""
    project(f"tag = {tag!r}; stored.clear()")
    return project


def test_a_job_waits_for_the_commit_and_sees_the_row(run, module_app, tag):
    id = run("""
        with transaction.atomic():
            Item.objects.create(name=tag)
            result = note.send(tag, "job").message_id
            jobs.publish("shop.made", tag)
            time.sleep(0.3)
            assert stored == []
        assert stored == ["job"]
    """)
    [job] = module_app.wait_for(tag, name="job")
    assert (job["seen"], job["id"]) == (True, id)
    assert module_app.wait_for(tag, name="event")


def test_a_rollback_leaves_no_job_and_no_event(run, module_app, tag):
    stored = run("""
        with rolled_back():
            Item.objects.create(name=tag)
            note.send(tag, "gone")
            jobs.publish("shop.made", tag)
        with transaction.atomic():
            note.send(tag, "next")
            jobs.publish("shop.made", tag + " next")
        result = stored
    """)
    assert stored == ["next"]
    module_app.wait_for(f"{tag} next")
    assert [each["name"] for each in module_app.wait_for(tag)] == ["next"]


def test_savepoints_drop_only_their_own_sends_and_order_is_kept(run):
    assert run("""
        with transaction.atomic():
            with rolled_back():
                note.send(tag, "first gone")
            note.send(tag, "a")
            with transaction.atomic():
                note.send(tag, "b")
                with rolled_back():
                    with transaction.atomic():
                        note.send(tag, "inner gone")
                note.send(tag, "c")
            point = transaction.savepoint()
            note.send(tag, "by hand gone")
            transaction.savepoint_rollback(point)
            note.send(tag, "d")
        result = stored
    """) == ["a", "b", "c", "d"]


def test_a_commit_callback_that_raises_costs_no_job(run):
    assert run("""
        with pytest.raises(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: note.send(tag, "from a callback"))
            transaction.on_commit(lambda: 1 / 0)
            note.send(tag, "held")
        result = stored
    """) == ["held", "from a callback"]


def test_with_two_databases_a_job_waits_for_both(run):
    assert run("""
        with rolled_back("other"), transaction.atomic():
            note.send(tag, "gone")
        with transaction.atomic("other"):
            with transaction.atomic():
                note.send(tag, "both")
            assert stored == []
        result = stored
    """) == ["both"]


def test_asend_and_bulk_wait_for_the_commit_too(run):
    assert run("""
        from asgiref.sync import async_to_sync

        with rolled_back():
            async_to_sync(note.asend)(tag, "gone")
        with transaction.atomic():
            async_to_sync(note.asend)(tag, "async")
            with jobs.bulk():
                note.send(tag, "bulk")
            assert stored == []
        asyncio.run(note.asend(tag, "outside"))
        result = stored
    """) == ["async", "bulk", "outside"]


def test_a_failure_after_the_commit_is_logged_and_raised_after_the_others_were_tried(run):
    stored, log, error, committed = run("""
        from unittest import TestCase

        with TestCase().assertLogs("jobs.django") as logs, pytest.raises(jobs.Error) as caught:
            with transaction.atomic():
                Item.objects.create(name=tag)
                note.send(tag, "before")
                jobs.send("nobody", args=[tag, "precious"], queue_name="unpartitioned", key="k")
                note.send(tag, "after")
                transaction.on_commit(lambda: stored.append("callback"))
        error = caught.exconly()
        result = stored, logs.output, error, Item.objects.filter(name=tag).exists()
    """)
    assert sorted(stored) == ["after", "before", "callback"]
    assert len(log) == 1
    assert '"precious"' in log[0]
    assert "has no partitions" in error
    assert "The transaction has committed" in error
    assert committed


@pytest.mark.parametrize("call", ["untyped.send(item)", "untyped.send([item])", "note.send(tag, item)"])
def test_a_model_instance_is_refused_at_once_with_the_fix(run, call):
    error = run(f"""
        item = Item.objects.create(name=tag)
        with transaction.atomic(), pytest.raises(jobs.InvalidJob) as caught:
            {call}
        result = str(caught.value)
    """)
    assert "Item" in error
    assert "key" in error or ".pk" in error
