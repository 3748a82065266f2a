"""One of Django's databases as our `database_url`."""

from __future__ import annotations

from urllib.parse import quote, urlencode

from django.db import connections

from jobs.core.errors import ConfigError

# The options that Django or psycopg use themselves. The rest are libpq's.
_NOT_LIBPQ = {
    "assume_role",
    "cursor_factory",
    "isolation_level",
    "pool",
    "prepare_threshold",
    "server_side_binding",
}


def url_of(alias: str) -> str:
    """We connect apart from Django, so our writes are never part of a request's transaction."""
    connection = connections[alias]
    given = connection.settings_dict
    if connection.vendor == "sqlite":
        return f"sqlite:///{given['NAME']}"
    if connection.vendor != "postgresql":
        raise ConfigError(
            f"JOBS['database'] is {alias!r}, which is {connection.vendor}. Use PostgreSQL or SQLite."
        )
    options = {name: value for name, value in given["OPTIONS"].items() if name not in _NOT_LIBPQ}
    if role := given["OPTIONS"].get("assume_role"):
        options["options"] = f"{options.get('options', '')} -c role={role}".strip()
    options |= {name.lower(): given[name] for name in ("HOST", "PORT") if given[name]}
    user, password, name = (quote(str(given[each] or ""), safe="") for each in ("USER", "PASSWORD", "NAME"))
    return f"postgresql://{user}{password and ':'}{password}@/{name}?{urlencode(options)}"
