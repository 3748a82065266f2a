"""The dashboard inside another application: one view, behind that application's login, hands requests on."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from jobs.core.errors import ConfigError

if TYPE_CHECKING:
    import flask
    from django.http import HttpRequest, HttpResponseBase
    from werkzeug import Response

Login = Callable[[Callable[..., Any]], Callable[..., Any]]

NEEDS_EXTRA = "The dashboard needs Flask and waitress. Install jobs with its 'dashboard' extra."


def flask_blueprint(
    *, login: Login, read_only: bool = False, name: str = "jobs_dashboard"
) -> flask.Blueprint:
    """A blueprint to register under any prefix. `login` is a view decorator, such as `login_required`."""
    import flask

    dashboard = _create(login, read_only)

    def jobs_dashboard(rest: str = "") -> Response:
        flask.request.host  # noqa: B018 - It raises for a host outside TRUSTED_HOSTS.
        return _forward(dashboard, flask.request.environ, rest, flask.request.get_data())

    blueprint = flask.Blueprint(name, __name__)
    view = login(jobs_dashboard)
    blueprint.add_url_rule("/", "page", view)
    blueprint.add_url_rule("/<path:rest>", "part", view, methods=["GET", "POST"])
    return blueprint


def django_urls(*, login: Login | None = None, read_only: bool = False, name: str = "jobs_dashboard") -> Any:
    """URLs for `path("jobs/", ...)`. `login` is a view decorator, and `staff_member_required` unless given."""
    from django.contrib.admin.views.decorators import staff_member_required
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import include, path
    from django.views.decorators.csrf import csrf_exempt

    from jobs.dashboard import django_checks

    staff_only = login is None
    login = staff_member_required if login is None else login
    dashboard = _create(login, read_only)

    def jobs_dashboard(request: HttpRequest, rest: str = "") -> HttpResponseBase:
        # get_host() raises for a host outside ALLOWED_HOSTS.
        environ = {**request.META, "HTTP_HOST": request.get_host(), "wsgi.url_scheme": request.scheme}
        answer = _forward(dashboard, environ, rest, request.body)
        kind = StreamingHttpResponse if answer.content_length is None else HttpResponse
        return kind(answer.response, status=answer.status_code, headers=dict(answer.headers))

    guarded = django_checks.explaining(login(jobs_dashboard)) if staff_only else login(jobs_dashboard)
    view = csrf_exempt(guarded)  # The dashboard checks its own token.
    page = path("", view, name="page")
    return include(([django_checks.checking(page) if staff_only else page, path("<path:rest>", view)], name))


def _create(login: object, read_only: bool) -> flask.Flask:
    if not callable(login):
        raise ConfigError(f"login must be a view decorator, such as login_required, not {login!r}.")
    try:
        from jobs.dashboard.app import create_app
    except ModuleNotFoundError as error:
        raise ConfigError(NEEDS_EXTRA) from error
    return create_app(read_only=read_only)


def _forward(dashboard: flask.Flask, environ: Mapping[str, Any], rest: str, body: bytes) -> Response:
    from werkzeug import Response

    inner = {
        **environ,
        "SCRIPT_NAME": "",
        "PATH_INFO": f"/{rest}".encode().decode("latin-1"),
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": io.BytesIO(body),
    }
    inner.pop("wsgi.file_wrapper", None)
    return Response.from_app(dashboard, inner)
