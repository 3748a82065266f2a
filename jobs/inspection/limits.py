"""Setting limits, weights and pauses at run time. They are kept in the database, where workers follow them."""

from __future__ import annotations

from typing import NoReturn
from uuid import UUID

from jobs.app.runtime import get_broker
from jobs.core.errors import ConfigError
from jobs.core.limits import CONCURRENCY, EVERY_KEY, PAUSED, RATE, WEIGHT, DeclaredLimit, Limit, stored_key
from jobs.core.options import check_count
from jobs.core.queues import GROUP, full_name
from jobs.core.rates import parse_rate
from jobs.core.text import suggest
from jobs.middleware.holding import Holding

LIGHTEST, HEAVIEST = 0.001, 1000


def set_limit(
    name: str, *, key: object = None, rate: str | None = None, concurrency: int | None = None
) -> None:
    """Change a rate or a concurrency for one key, or with no `key` for each key that has none of its own.

    `name` is a limit's, or an actor's. It reaches the waiting jobs within two seconds.
    """
    values: dict[str, str | None] = {}
    if rate is not None:
        parse_rate(rate, "rate")
        values[RATE] = rate.strip()
    if concurrency is not None:
        check_count(concurrency, "concurrency")
        values[CONCURRENCY] = str(concurrency)
    if not values:
        raise ConfigError("set_limit() needs rate= or concurrency=. To remove a limit, use clear_limit().")
    changes = []
    for kind, value in values.items():
        limit, *_ = _named(name, kind, declared()) or _unknown_limit(name)
        if key is not None and not limit.keyed:
            raise ConfigError(
                f"The {kind} of {name} is one for all its jobs, so it takes no key. It lacks per=."
            )
        changes.append(Limit(kind, limit.name, _key(key), value))
    _write(changes)


def clear_limit(name: str, *, key: object = None) -> None:
    """Go back to the rate and the concurrency that held before `set_limit`."""
    known, current = declared(), in_force()
    names = {(kind, each.name) for kind in (RATE, CONCURRENCY) for each in _named(name, kind, known)[:1]}
    names |= {each[:2] for each in current if each.name == name and each.kind in (RATE, CONCURRENCY)}
    if not names:
        _unknown_limit(name)
    _write([each._replace(value=None) for each in current if each[:2] in names and each.key == _key(key)])


def clear(kind: str, name: str, key: object) -> None:
    """Clear one value of those that are in force."""
    _write([Limit(kind, name, _key(key), None)])


def set_weight(queue: str, *, key: object, weight: float) -> None:
    """Give a key `weight` times the turns of an ordinary key in this queue. The default is 1."""
    if type(weight) not in (int, float) or not LIGHTEST <= weight <= HEAVIEST:
        raise ConfigError(f"weight={weight!r:.40} must be a number from {LIGHTEST} to {HEAVIEST}.")
    _write([Limit(WEIGHT, keyed_queue(queue), _key(key), None if weight == 1 else f"{weight:g}")])


def set_paused(queue: str, key: object, paused: bool) -> None:
    _write([Limit(PAUSED, keyed_queue(queue), _key(key), "yes" if paused else None)])


def drop_key(queue: str, key: object, up_to: int | None = None) -> int:
    """Cancel a key's held jobs, and say how many. Workers drop them, so callbacks and tracks hear of it.

    `up_to` is an earlier answer of `lines.newest`, and spares the jobs that were held since.
    """
    queue = keyed_queue(queue)
    from jobs.database import lines

    return lines.cancel_key(get_broker().database, queue, _key(key), up_to)


def in_force() -> list[Limit]:
    database = get_broker().database
    from jobs.database import limits

    return limits.in_force(database)


def declared() -> list[DeclaredLimit]:
    """What the workers' code has, or this process's own."""
    broker = get_broker()
    database = broker.database
    from jobs.database import limits

    own: list[DeclaredLimit] = broker.find(Holding).declared_limits()
    return own + limits.declared(database)


def keyed_queue(queue: str) -> str:
    queues = {each.queue for each in declared() if each.has_keys}
    if (name := full_name(str(queue), queues)) not in queues:
        raise ConfigError(
            f"The queue {queue!r:.140} has no keys.{suggest(name, queues)} Give one of its actors fair_by, "
            "order_by (with several partitions) or a limit with per=, and start a worker or run: jobsctl declare MODULE"
        )
    return name


def _named(name: str, kind: str, known: list[DeclaredLimit]) -> list[DeclaredLimit]:
    """An actor's limit, or else a shared one, which is best known by the actors that declare it."""
    name, known = str(name).strip(), [each for each in known if each.kind == kind]
    found = [each for each in known if each.actor == name] or [each for each in known if each.name == name]
    groups = {each.queue for each in found if each.queue.startswith(GROUP)}
    if len(groups) > 1 and len(names := sorted({each.name for each in found})) > 1:
        raise ConfigError(f"Several groups have a subscriber {name!r}. Name one of: {', '.join(names)}")
    return sorted(found, key=lambda each: each.value is None)


def _unknown_limit(name: str) -> NoReturn:
    names = {word for each in declared() for word in (each.name, each.actor)}
    raise ConfigError(
        f"No limit is called {name!r:.140}.{suggest(str(name), names)} An actor can be given one if it has "
        "fair_by, order_by or a limit, once a worker has started or after: jobsctl declare MODULE"
    )


def _key(key: object) -> str:
    if key is None:
        return EVERY_KEY
    if isinstance(key, bool) or not isinstance(key, str | int | UUID) or key == "":
        raise ConfigError(f"key={key!r:.80} must be text that is not empty, a whole number or a UUID.")
    return stored_key(str(key))


def _write(changes: list[Limit]) -> None:
    from jobs.database import limits

    limits.write(get_broker().database, changes)
