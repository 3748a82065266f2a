"""The option `sensitive`. Arguments are hidden where they are shown, so no job passes through here."""

from __future__ import annotations

import logging
from typing import Any

import dramatiq
from dramatiq.results import Results

from jobs.client.hooks import Middleware
from jobs.core.parameters import sensitive_places
from jobs.middleware.results import RedisResults

log = logging.getLogger("jobs.worker")


class Privacy(Middleware):
    actor_options = {"sensitive"}

    def after_declare_actor(self, broker: Any, actor: dramatiq.Actor[Any, Any]) -> None:
        sensitive_places(actor)

    def after_worker_boot(self, broker: Any, worker: Any) -> None:
        if broker.settings.encryption_keys and not isinstance(broker.find(Results).backend, RedisResults):
            log.warning("encryption_keys does not cover the application's own Results backend.")
