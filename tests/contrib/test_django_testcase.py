"""The test kit inside Django's TestCase, which never commits. No server runs."""

import os
import sys

import pytest

from support import projects

TASKS = """
import jobs
from shop.models import Item

@jobs.actor
def copy(pk: int):
    Item.objects.create(name=Item.objects.get(pk=pk).name + " copy")

@jobs.actor(inbox=True)
def add_once(name: str):
    Item.objects.create(name=name)
    copy.send(Item.objects.get(name=name).pk)

@jobs.actor
async def add_async(name: str):
    await Item.objects.acreate(name=name)

@jobs.actor(max_retries=0)
def broken():
    raise KeyError("planned")
"""
TESTS = """
from django.db import transaction
from django.test import TestCase, TransactionTestCase
from jobs.testing import Harness
from shop.models import Item
from shop.tasks import *

class Cases:
    def setUp(self):
        self.jobs = self.enterContext(Harness())

    def assertItems(self, *names):
        self.assertEqual(sorted(Item.objects.values_list("name", flat=True)), list(names))

    def test_a_job_sees_the_rows_of_the_test(self):
        item = Item.objects.create(name="a")
        copy.send(item.pk)
        self.assertEqual([each.args for each in self.jobs.sent(copy)], [(item.pk,)])
        self.jobs.drain(raise_errors=True)
        self.assertItems("a", "a copy")

    def test_an_atomic_block_holds_and_drops_its_sends(self):
        with self.assertRaises(KeyError), transaction.atomic():
            copy.send(1)
            raise KeyError
        with transaction.atomic():
            copy.send(2)
            jobs.publish("shop.made", 2)
            self.assertEqual(self.jobs.sent(), [])
        self.assertEqual([each.args for each in self.jobs.sent()], [(2,)])
        self.assertEqual([each.body for each in self.jobs.published()], [2])

    def test_delivering_twice_shows_which_jobs_are_idempotent(self):
        add_once.send("a")
        self.jobs.drain(twice=True, raise_errors=True)
        self.assertItems("a", "a copy", "a copy")

    def test_a_delay_follows_the_clock_of_the_test(self):
        copy.with_options(delay="1h").send(Item.objects.create(name="a").pk)
        self.jobs.run_for("59m")
        self.assertItems("a")
        self.jobs.run_for("2m")
        self.assertItems("a", "a copy")

    def test_an_async_job_shares_the_transaction(self):
        add_async.send("a")
        self.jobs.drain(raise_errors=True)
        self.assertItems("a")

    def test_a_failure_is_raised(self):
        broken.send()
        with self.assertRaises(KeyError):
            self.jobs.drain(raise_errors=True)
        self.assertItems()

class NeverCommits(Cases, TestCase):
    def test_capturing_callbacks_sends_once(self):
        with self.captureOnCommitCallbacks(execute=True), transaction.atomic():
            copy.send(1)
        self.assertEqual(len(self.jobs.sent()), 1)

    async def test_asend(self):
        from asgiref.sync import sync_to_async

        await add_once.asend("a")
        await sync_to_async(self.jobs.drain)(raise_errors=True)
        self.assertEqual(await Item.objects.acount(), 2)

class Commits(Cases, TransactionTestCase):
    pass
"""


@pytest.mark.parametrize(
    ("kind", "outbox", "django"),
    [
        ("sqlite", False, 5),
        ("postgresql", True, 5),
        pytest.param("sqlite", True, 6, marks=pytest.mark.slow),
        pytest.param("postgresql", False, 6, marks=pytest.mark.slow),
    ],
)
def test_the_harness_works_under_manage_py_test(request, make_app, kind, outbox, django):
    app = make_app(os.environ["JOBS_BROKER_URL"], os.environ["JOBS_REDIS_URL"])  # Both refuse everybody.
    python = projects.second_python(app) if django == 6 else sys.executable
    with projects.database(kind, request, app.directory) as url:
        databases = {"default": projects.django_database(url)}
        projects.django_project(app, TASKS, DATABASES=databases, JOBS={"outbox": outbox})
        app.write(TESTS, "shop.tests")
        assert "Ran 14 tests" in projects.finish(app, python, "manage.py", "test", "shop")
