"""Async Django code with the outbox, where gevent has made every thread a greenlet."""

import json

import pytest

from support import projects

TASKS = """
import jobs

@jobs.actor
def note(name: str): ...
"""
PROGRAM = """
from asgiref.sync import async_to_sync

async def view(name):
    async def busy():
        while not sending.done():
            await asyncio.sleep(0.001)  # It needs the running loop, while the others' queries wait.

    sending = asyncio.gather(note.asend(name), note.asend(name))
    await asyncio.gather(sending, busy())

async def careless_view():
    note.send("sync in async")

async_to_sync(view)("alone")
async_to_sync(careless_view)()
with transaction.atomic():
    async_to_sync(view)("committed")
with pytest.raises(KeyError), transaction.atomic():
    async_to_sync(view)("rolled back")
    raise KeyError
"""


@pytest.mark.slow
def test_async_code_sends_through_the_outbox_and_joins_its_callers_transaction(app, postgres_url):
    databases = {"default": projects.django_database(postgres_url)}
    projects.django_project(app, TASKS, DATABASES=databases, JOBS={"outbox": True})
    with projects.shell(app, "from gevent import monkey; monkey.patch_all()") as run:
        run(projects.DJANGO_START + PROGRAM)
    rows = projects.query(postgres_url, "SELECT body FROM jobs_outbox ORDER BY id")
    names = [json.loads(body)["args"][0] for (body,) in rows]
    assert names == ["alone", "alone", "sync in async", "committed", "committed"]
