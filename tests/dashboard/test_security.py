import base64
import json
import re
import socket

import pytest

from jobs.dashboard.app import create_app
from jobs.dashboard.server import door_for
from support.dashboard import Client, start_dashboard

PASSWORD = "correct horse: båttery"
ACTIONS = [
    "pause",
    "resume",
    "cancel",
    "dead/replay",
    "dead/discard",
    "dead/replay-group",
    "dead/discard-group",
    "job/run",
    *(f"run/{verb}" for verb in ("signal", "cancel", "retry")),
    *(f"schedule/{verb}" for verb in ("pause", "resume", "run", "remove")),
    *(f"key/{verb}" for verb in ("pause", "resume", "drop", "limit")),
]


def basic(password):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}


@pytest.fixture(scope="module")
def locked(module_app):
    environment = {"JOBS_DASHBOARD_PASSWORD": f"{PASSWORD}\r\n"}
    client = start_dashboard(module_app, "--read-only", "--allow-host", " Jobs.Example.com", env=environment)
    client.headers = basic(PASSWORD)
    return client


@pytest.mark.parametrize("password", [None, "  "])
def test_another_address_needs_a_password(module_app, password):
    done = module_app.cli("dashboard", "--bind", "0.0.0.0:0", env={"JOBS_DASHBOARD_PASSWORD": password})
    assert done.returncode == 2
    assert "JOBS_DASHBOARD_PASSWORD" in done.stderr


def test_the_playground_needs_loopback_even_with_a_password(module_app):
    environment = {"JOBS_DASHBOARD_PASSWORD": PASSWORD}
    done = module_app.cli("dashboard", "--bind", "0.0.0.0:0", "--playground", env=environment)
    assert done.returncode == 2
    assert "loopback" in done.stderr


def test_a_taken_port_is_named(module_app):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = module_app.cli("dashboard", "--bind", f"127.0.0.1:{port}")
    assert done.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in done.stderr


@pytest.mark.parametrize("path", ["", "api/live", "api/dead", "assets/any/app.js"])
def test_everything_is_behind_the_password(locked, path):
    for headers in (
        {},
        basic(""),
        basic("wrong"),
        {"Authorization": "Bearer x"},
        {"Authorization": "Basic %"},
    ):
        answer = Client(locked.url, headers).request(path)
        assert answer.status == 401
        assert answer.headers["WWW-Authenticate"].startswith("Basic")
    assert locked.request(path).status == 200
    assert "horse" not in locked.process.log


@pytest.mark.parametrize(
    "host, status",
    [
        ("localhost:8000", 200),
        ("LOCALHOST.", 200),
        ("[::1]:8000", 200),
        ("jobs.example.com", 200),
        ("other.example.com", 400),
        ("localhost.example.com", 400),
        ("127.0.0.1.example.com", 400),
        ("example.com@localhost", 400),
        ("192.0.2.1", 400),
        ("", 400),
    ],
)
def test_the_host_header_is_checked(locked, host, status):
    assert locked.request("api/live", headers={"Host": host}).status == status


def test_on_every_address_it_answers_to_addresses_and_not_to_strange_names():
    client = create_app(door=door_for("0.0.0.0", PASSWORD, [])).test_client()

    def status(host):
        return client.get(
            "/assets/any/logo.svg", headers={"Host": host, **basic(PASSWORD)}, buffered=True
        ).status_code

    assert [status("192.0.2.1:80"), status(socket.gethostname()), status("example.com")] == [200, 200, 400]


@pytest.mark.parametrize("path", ACTIONS)
def test_read_only_refuses_every_action(locked, path):
    answer = locked.act(path, queue="emails")
    assert (answer.status, answer.json) == (403, {"error": "This dashboard is read-only."})


@pytest.mark.parametrize("path", [*ACTIONS, "dead/refresh"])
def test_an_action_needs_the_token_of_this_browser(dashboard, path):
    mine, stranger = Client(dashboard.url), Client(dashboard.url)
    assert stranger.request(f"api/{path}", "{}", {"X-Jobs-Token": mine.settings()["token"]}).status == 403
    assert mine.request(f"api/{path}", "{}").status == 403
    assert mine.act(path, {"X-Jobs-Token": stranger.settings()["token"]}).status == 403
    assert mine.request(f"api/{path}").status == 405


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_site_cannot_act_even_with_the_token(dashboard, headers):
    assert dashboard.act("cancel", headers, id="one").status == 403
    assert dashboard.act("cancel", {"Origin": dashboard.url.rstrip("/")}, id="one").status == 200


@pytest.mark.parametrize("path", ["", "api/live", "assets/any/app.js", "nothing"])
def test_every_answer_has_a_strict_policy(dashboard, path):
    headers = dashboard.request(path).headers
    policy = dict(rule.strip().split(" ", 1) for rule in headers["Content-Security-Policy"].split(";"))
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}
    assert headers["X-Content-Type-Options"] == "nosniff"


def test_the_page_needs_nothing_but_its_own_assets(dashboard):
    addresses = re.findall(r'(?:src|href)="([^#].*?)"', dashboard.request().text)
    assert len(addresses) > 10
    for address in addresses:
        assert address.startswith("assets/")
        assert dashboard.request(address).status == 200
    assert dashboard.request("assets/any/../app.py").status == 404


@pytest.mark.parametrize(
    "body, status, cause",
    [
        ("not JSON", 400, "cannot be read"),
        (b'{"queue": "\xff"}', 400, "cannot be read"),
        ("{}", 400, "queue"),
        ('{"queue": 7}', 400, "queue"),
        ('{"queue": "no_such_queue"}', 200, "no_such_queue"),
        pytest.param(json.dumps({"queue": "q" * 256}), 400, "255", id="long"),
        pytest.param('{"queue": ' + "[" * 100_000, 400, "queue", id="deep"),
    ],
)
def test_a_bad_order_is_told_why(dashboard, body, status, cause):
    answer = dashboard.request("api/pause", body, {"X-Jobs-Token": dashboard.settings()["token"]})
    assert answer.status == status
    assert cause in answer.json["error"]


def test_a_large_request_is_refused_unread(dashboard):
    assert dashboard.request("api/pause", "", {"Content-Length": str(2**21)}).status == 413


def test_there_is_no_playground_unless_asked_for(dashboard):
    assert dashboard.settings()["playground"] is False
    assert dashboard.act("playground/start").status == 404
