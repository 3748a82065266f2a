"""Setting `jobs` up from Django's settings."""

from __future__ import annotations

import sys
from typing import Any

import django
import dramatiq
from django.apps import AppConfig
from django.core import checks
from django.core.signals import setting_changed
from django.utils.module_loading import autodiscover_modules

from jobs.app.runtime import get_broker
from jobs.contrib.django import dramatiq_app, settings
from jobs.contrib.django.connections import Connections
from jobs.contrib.django.inbox import Inbox
from jobs.contrib.django.transactions import Transactions
from jobs.core.errors import ConfigError


class JobsConfig(AppConfig):
    name = "jobs.contrib.django"
    label = "jobs_queue"
    verbose_name = "Jobs"

    def __init__(self, *args: Any) -> None:
        """Any app's models may import actors, Dramatiq's own too, before `ready()` is called."""
        super().__init__(*args)
        broker = get_broker()
        dramatiq_app.adopt_middleware(broker)
        dramatiq.set_broker(broker)
        for kind in (Connections, Transactions, Inbox):
            if broker.find(kind) is None:
                broker.add_middleware(kind())
        settings.apply_early()

    def ready(self) -> None:
        checks.register(settings.check, "jobs")
        setting_changed.connect(settings.changed)
        dramatiq_app.warn_of_idle_settings(get_broker())
        try:
            settings.apply()
        except ConfigError as error:
            if "jobs.app.loader" in sys.modules:  # jobsctl runs no system checks.
                raise
            # The checks report it. A web server runs none, so its sends must not fall back on the defaults.
            get_broker().find(Transactions).bad_settings = error
            return
        autodiscover_modules("tasks")
        if django.VERSION >= (6,):
            from jobs.contrib.django.backend import declare_tasks

            declare_tasks()
