"""A Django 6 application."""

import ledger
from django.tasks import task

import jobs


@task
def add(a, b):
    ledger.record("added", sum=a + b)
    return a + b


@task
def refuse():
    raise jobs.Reject("No.")


@jobs.actor(inbox=True, track=True)
def credit(name: str):
    ledger.record("credited", name=name)
