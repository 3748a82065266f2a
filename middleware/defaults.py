"""The middleware of every broker, in the order in which it admits a job."""

from __future__ import annotations

from typing import TYPE_CHECKING

import dramatiq
from dramatiq.middleware import AgeLimit, Callbacks, Pipelines, Retries, ShutdownNotifications, TimeLimit
from dramatiq.results import Results

from jobs.middleware.aborts import Aborts
from jobs.middleware.backpressure import Backpressure
from jobs.middleware.breaker import CircuitBreaker
from jobs.middleware.concurrency import ConcurrencyLimit
from jobs.middleware.control import Control
from jobs.middleware.cron import Cron
from jobs.middleware.expiry import Expiry
from jobs.middleware.fan_in import FanIn
from jobs.middleware.history import History
from jobs.middleware.holding import Holding
from jobs.middleware.idempotency import Idempotency
from jobs.middleware.large_bodies import LargeBodies
from jobs.middleware.metrics import Metrics
from jobs.middleware.on_dead import OnDead
from jobs.middleware.ordering import Ordering
from jobs.middleware.otel import OpenTelemetry
from jobs.middleware.poison import PoisonFence
from jobs.middleware.privacy import Privacy
from jobs.middleware.rate_limit import RateLimit
from jobs.middleware.results import RedisResults
from jobs.middleware.sentry import Sentry
from jobs.middleware.steps import Steps
from jobs.middleware.tracking import Tracking
from jobs.middleware.unique import Unique

if TYPE_CHECKING:
    from jobs.app.broker import Broker


def defaults(broker: Broker) -> list[dramatiq.Middleware]:
    observers = [
        Sentry(),
        OpenTelemetry(),
        Metrics(),
        Tracking(),
        History(),
        FanIn(),
        Cron(),
        OnDead(),
        Aborts(),
    ]
    fences = [Ordering(), Control(), Expiry(), PoisonFence()]
    breaker, concurrency, rate = CircuitBreaker(), ConcurrencyLimit(), RateLimit()
    holding = Holding([rate, concurrency, breaker])
    guards = [breaker, Idempotency(), concurrency, rate, Unique(), Backpressure(), Steps()]
    from_dramatiq = [AgeLimit(), TimeLimit(), ShutdownNotifications(), Callbacks(), Pipelines(), Retries()]
    ours = [Privacy(), *observers, *fences, holding, LargeBodies(), *guards]
    return [*ours, *from_dramatiq, Results(backend=RedisResults(broker))]
