"""Living with django-dramatiq, whose app makes a broker of its own from DRAMATIQ_BROKER."""

from __future__ import annotations

import logging
from typing import Any

import dramatiq
from django.apps import apps
from django.conf import settings

from jobs.app.broker import Broker

log = logging.getLogger("jobs.django")


def adopt_middleware(broker: Broker) -> None:
    """Call it before our broker takes the place of theirs."""
    theirs = dramatiq.broker.global_broker
    if theirs is not None and theirs is not broker and _config():
        # We tidy connections too, and unlike theirs ours spares the transaction of a test.
        broker.adopt([each for each in theirs.middleware if type(each).__name__ != "DbConnectionsMiddleware"])


def warn_of_idle_settings(broker: Broker) -> None:
    if (config := _config()) is None:
        return
    if dramatiq.get_broker() is not broker:
        log.warning(
            "django_dramatiq has set a broker of its own, which @dramatiq.actor now sends to. "
            'List it before "jobs.contrib.django" in INSTALLED_APPS.'
        )
        return
    if config.broker_settings().get("OPTIONS"):
        log.warning(
            "DRAMATIQ_BROKER['OPTIONS'] has no effect. Remove it: JOBS['broker_url'] names the broker."
        )
    for name in ("DRAMATIQ_AUTODISCOVER_MODULES", "DRAMATIQ_IGNORED_MODULES"):
        if getattr(settings, name, None):
            log.warning(
                "%s has no effect. A worker imports each app's tasks, and the modules it is given.", name
            )


def _config() -> Any:
    """Apps are still loading, so `apps.is_installed` cannot be asked."""
    return next((each for each in apps.app_configs.values() if each.name == "django_dramatiq"), None)
