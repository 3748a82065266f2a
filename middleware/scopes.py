"""Whose limit or key it is, and what that is called in Redis."""

from __future__ import annotations

import hashlib
from typing import Any, Generic, Protocol, TypeVar

import dramatiq

from jobs.client.hooks import Middleware
from jobs.core.errors import ConfigError
from jobs.core.job import Job
from jobs.core.keys import Key, KeySpec
from jobs.redis.store import Store

_LONGEST_KEY = 200


def owner_of(actor: dramatiq.Actor[Any, Any]) -> str:
    """Two services may each have a subscriber of one name, so a group's name goes in front."""
    queue = actor.queue_name
    return f"{queue}/{actor.actor_name}" if ":" in queue else actor.actor_name


def key_of(spec: object, actor: dramatiq.Actor[Any, Any], option: str) -> Key:
    return Key(spec, actor.fn, f"{actor.actor_name}: {option}")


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

    def __init__(self, option: str, limit: Shareable, actor: dramatiq.Actor[Any, Any]) -> None:
        self.owner = limit.name or owner_of(actor)
        self._kind = f"{option}-shared" if limit.name else option
        self._per = None if limit.per is None else key_of(limit.per, actor, f"{option}'s per")

    def key(self, job: Job) -> str:
        return self._per(*job.arguments) if self._per else ""

    def redis_key(self, store: Store, key: str) -> str:
        return store.key(self._kind, short_name(self.owner, key))


L = TypeVar("L", bound=Shareable)


class LimitGuard(Middleware, Generic[L]):
    """A guard whose one option is a limit. Actors that share a limit's name must agree on its terms."""

    def __init__(self) -> None:
        self._limits: dict[str, tuple[L, Scope]] = {}

    def read(self, given: Any) -> L:
        raise NotImplementedError

    def after_declare_actor(self, broker: dramatiq.Broker, actor: dramatiq.Actor[Any, Any]) -> None:
        (option,), name = self.actor_options, actor.actor_name
        if (given := actor.options.get(option)) is None:
            return
        try:
            limit = self.read(given)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        for other_name, (other, _) in self._limits.items():
            shared = limit.name is not None and other.name == limit.name and other_name != name
            if shared and (other._terms != limit._terms or (other.per is None) != (limit.per is None)):
                raise ConfigError(
                    f"{name} and {other_name} share the name {limit.name!r}, but one has {limit!r} and "
                    f"the other {other!r}. Make them equal, or use two names."
                )
        self._limits[name] = limit, Scope(option, limit, actor)


def check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _LONGEST_KEY):
        raise ConfigError(f"name={name!r:.60} must be text of 1 to {_LONGEST_KEY} characters.")
