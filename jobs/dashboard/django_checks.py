"""What the dashboard's default login needs of a Django project, as a system check and in place of a bare 500."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.http import HttpResponseServerError
from django.urls import NoReverseMatch, URLPattern, reverse
from django.utils.module_loading import import_string

log = logging.getLogger("jobs.dashboard")

_APPS = ("django.contrib.admin", "django.contrib.auth", "django.contrib.contenttypes")
_MIDDLEWARE = (
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
)
_HINT = "Add these, or give django_urls() a login= of your own."


class _CheckingPattern(URLPattern):
    """Django asks each URL pattern for its checks, so this one needs no installed app."""

    def check(self) -> list[checks.CheckMessage]:
        problem = _problem()
        return [
            *super().check(),
            *([checks.Warning(problem, _HINT, id="jobs_queue.W001")] if problem else []),
        ]


def checking(pattern: URLPattern) -> URLPattern:
    return _CheckingPattern(pattern.pattern, pattern.callback, name=pattern.name)


def explaining(view: Callable[..., Any]) -> Callable[..., Any]:
    """A web server runs no system checks."""

    @wraps(view)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return view(*args, **kwargs)
        except (AttributeError, NoReverseMatch):
            if not (problem := _problem()):
                raise
            log.exception("%s %s", problem, _HINT)
            return HttpResponseServerError(f"{problem} {_HINT}", content_type="text/plain")

    return explained


def _problem() -> str | None:
    missing = [f"{app!r} in INSTALLED_APPS" for app in _APPS if not apps.is_installed(app)]
    # By name, since the auth middleware cannot be imported without its app.
    kinds = [kind for path in settings.MIDDLEWARE for kind in getattr(import_string(path), "__mro__", ())]
    names = {f"{kind.__module__}.{kind.__name__}" for kind in kinds}
    missing += [f"{name!r} in MIDDLEWARE" for name in _MIDDLEWARE if name not in names]
    try:
        reverse("admin:login")
    except NoReverseMatch:
        missing.append("admin.site.urls in the URLconf")
    return (
        f"The jobs dashboard signs staff in through Django's admin, and lacks {', '.join(missing)}."
        if missing
        else None
    )
