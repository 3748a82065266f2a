"""Whose limit or key it is, and what that is called in Redis."""

from __future__ import annotations

import hashlib
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import dramatiq

from jobs.client.actor import Actor
from jobs.client.hooks import Middleware
from jobs.core.errors import ConfigError
from jobs.core.job import Job
from jobs.core.keys import Key, KeySpec
from jobs.core.limits import stored_key
from jobs.core.parameters import sensitive_places
from jobs.redis.store import Store

_LONGEST_KEY = 200


def owner_of(actor: dramatiq.Actor[Any, Any]) -> str:
    """Two services may each have a subscriber of one name, so a group's name goes in front."""
    queue = actor.queue_name
    return f"{queue}/{actor.actor_name}" if ":" in queue else actor.actor_name


def key_of(spec: object, actor: dramatiq.Actor[Any, Any], option: str) -> Key:
    label = f"{actor.actor_name}: {option}"
    return Key(spec, actor.fn, label, sensitive_places(actor), typed=isinstance(actor, Actor))


def short_name(owner: str, key: str) -> str:
    """No two pairs of owner and key share a name, and a key of any length makes a short one."""
    if len(key) > _LONGEST_KEY or key.startswith("#") or not key.isprintable():
        key = "#" + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    return f"{owner.replace('%', '%25').replace(':', '%3A')}:{key}"


class Shareable(Protocol):
    @property
    def per(self) -> KeySpec | None: ...

    @property
    def _terms(self) -> object: ...
    @property
    def name(self) -> str | None: ...


class Scope:
    """What one limit covers: an actor, or all that share a name, split by `per`."""

    def __init__(
        self, kind: str, actor: dramatiq.Actor[Any, Any], name: str | None, per: KeySpec | None
    ) -> None:
        self.owner = name or owner_of(actor)
        self.keyed = per is not None
        self._kind = f"{kind}-shared" if name else kind
        self._per = None if per is None else key_of(per, actor, f"{kind}'s per")

    def key(self, job: Job) -> str:
        return self._per(*job.arguments) if self._per else ""

    def redis_key(self, store: Store, key: str) -> str:
        return store.key(self._kind, short_name(self.owner, key))


class _LineScope(Scope):
    """The scope of a limit that only exists at run time. It goes by the key under which a job is held."""

    def key(self, job: Job) -> str:
        return job.held.key if job.held else ""


L = TypeVar("L", bound=Shareable)


class LimitGuard(Middleware, Generic[L]):
    """A guard whose one option is a limit. Actors that share a limit's name must agree on its terms."""

    kind: ClassVar[str]  # The option's name.
    settable: ClassVar[bool] = False

    def __init__(self) -> None:
        self._limits: dict[str, L] = {}
        self._scopes: dict[str, Scope] = {}

    @property
    def actor_options(self) -> set[str]:
        return {self.kind}

    def read(self, given: Any) -> L:
        raise NotImplementedError

    def describe(self, limit: L) -> str:
        """Its value, as it would be set at run time."""
        return "set"

    def changed(self, declared: L | None, value: str) -> L:
        """The limit that a value set at run time makes."""
        raise NotImplementedError

    def declared(self, actor_name: str) -> str | None:
        return self.describe(self._limits[actor_name]) if actor_name in self._limits else None

    def scope(self, actor_name: str) -> Scope:
        return self._scopes[actor_name]

    def allow(self, actor: dramatiq.Actor[Any, Any], name: str) -> None:
        """Let an actor that declares no such limit be given one at run time, under `name`."""
        self._scopes[actor.actor_name] = _LineScope(self.kind, actor, name, None)

    def covering(self, job: Job) -> tuple[str, str, str]:
        """The kind, name and key of a job's limit, as the database has them."""
        scope = self._scopes[job.actor_name]
        return self.kind, scope.owner, stored_key(scope.key(job))

    def limit_of(self, job: Job) -> L | None:
        """The limit in force: the one set at run time, or else the declared one."""
        declared = self._limits.get(job.actor_name)
        value = self.broker.limits.get(*self.covering(job)) if self._is_set(job) else None
        return declared if value is None else self.changed(declared, value)

    def applies_to(self, actor: dramatiq.Actor[Any, Any]) -> bool:
        return actor.actor_name in (self._scopes if self.broker.settings.database_url else self._limits)

    def wants(self, job: Job) -> bool:
        return job.actor_name in self._limits or (job.held is not None and self._is_set(job))

    def after_declare_actor(self, broker: dramatiq.Broker, actor: dramatiq.Actor[Any, Any]) -> None:
        name = actor.actor_name
        self._limits.pop(name, None)
        self._scopes.pop(name, None)
        if (given := actor.options.get(self.kind)) is None:
            return
        try:
            limit = self.read(given)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        for other_name, other in self._limits.items():
            shared = limit.name is not None and other.name == limit.name
            if shared and (other._terms != limit._terms or (other.per is None) != (limit.per is None)):
                raise ConfigError(
                    f"{name} and {other_name} share the name {limit.name!r}, but one has {limit!r} and "
                    f"the other {other!r}. Make them equal, or use two names."
                )
        self._scopes[name], self._limits[name] = Scope(self.kind, actor, limit.name, limit.per), limit

    def _is_set(self, job: Job) -> bool:
        return self.broker.limits.has(self.kind, self._scopes[job.actor_name].owner)


def check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _LONGEST_KEY):
        raise ConfigError(f"name={name!r:.60} must be text of 1 to {_LONGEST_KEY} characters.")
