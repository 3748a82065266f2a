"""A broker whose certificate comes from a private authority, and which asks for a client certificate."""

import os

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import jobs
from jobs.dev.servers import RabbitMQ, Tls

TASKS = """
    import jobs, ledger

    @jobs.actor
    def note(text):
        ledger.record("noted", text=text)
"""
FRAMEWORKS = {
    "django": """
        import django, django.conf
        django.conf.settings.configure(INSTALLED_APPS=["jobs.contrib.django"], JOBS={given})
        django.setup()
    """,
    "flask": """
        import flask, jobs.contrib.flask
        site = flask.Flask("site")
        site.config["JOBS"] = {given}
        jobs.contrib.flask.Jobs(site)
    """,
}


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("pems"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    trustme.CA().cert_pem.write_to_path(directory / "other-ca.pem")
    for name, identity in [("server", "127.0.0.1"), ("client", "client.invalid")]:
        issued = authority.issue_cert(identity)
        issued.cert_chain_pems[0].write_to_path(directory / f"{name}.pem")
        issued.private_key_pem.write_to_path(directory / f"{name}.key")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (directory / "locked.key").write_bytes(
        key.private_bytes(*form, serialization.BestAvailableEncryption(b"x"))
    )
    return directory


@pytest.fixture(scope="module")
def server(pems):
    tls = Tls(pems / "ca.pem", pems / "server.pem", pems / "server.key")
    asks = ["ssl_options.verify = verify_peer", "ssl_options.fail_if_no_peer_cert = true"]
    node = RabbitMQ(pems / "rabbitmq", tls=tls, config=asks).start()
    yield node
    node.kill()


def files(pems, **changes):
    names = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"} | changes
    return {f"broker_{kind}_file": pems / name for kind, name in names.items() if name}


@pytest.mark.slow
def test_three_settings_connect_however_they_are_given(server, pems, make_app, redis_url):
    app = make_app(server.tls_url, redis_url, "tls")
    app.write(TASKS)
    app.worker(env={f"JOBS_{name.upper()}": path for name, path in files(pems).items()})
    app.load(**files(pems)).note.send("configure")
    given = {name.upper(): str(path) for name, path in files(pems).items()}
    for name, source in FRAMEWORKS.items():
        app.run(f"{source.format(given=given)}\n        import tasks; tasks.note.send({name!r})")
    assert {each["text"] for each in app.wait_for("noted", 3)} == {"configure", *FRAMEWORKS}


@pytest.mark.slow
@pytest.mark.parametrize(
    "host, changes, cause",
    [
        ("localhost", {}, "Hostname mismatch"),
        ("127.0.0.1", {"ca": "other-ca.pem"}, "certificate verify failed"),
        ("127.0.0.1", {"cert": None, "key": None}, "cannot be reached"),
    ],
)
def test_a_wrong_name_or_authority_and_a_missing_certificate_are_refused(
    server, pems, make_app, redis_url, host, changes, cause
):
    app = make_app(server.tls_url.replace("127.0.0.1", host), redis_url, "tls")
    app.write(TASKS)
    with pytest.raises(jobs.BrokerUnavailable, match=cause):
        app.load(send_timeout="2s", **files(pems, **changes)).note.send("never")


@pytest.mark.parametrize(
    "url, changes, cause",
    [
        ("amqp://{}", {}, "broker_ca_file is set, so broker_url must start with amqps://"),
        ("amqps://{}/?ssl_options=%7B%7D", {}, "not both"),
        ("amqps://{}", {"ca": "absent.pem"}, "broker_ca_file cannot be loaded: .*No such file"),
        ("amqps://{}", {"cert": None}, "broker_key_file needs a broker_cert_file"),
        ("amqps://{}", {"key": "server.key"}, "broker_cert_file with broker_key_file cannot be loaded"),
        ("amqps://{}", {"key": "locked.key"}, "the key is encrypted"),
    ],
)
def test_files_that_cannot_work_are_named(pems, make_app, url, changes, cause):
    app = make_app(
        url.format(os.environ["JOBS_BROKER_URL"].partition("://")[2]), os.environ["JOBS_REDIS_URL"]
    )
    app.write(TASKS)
    with pytest.raises(jobs.ConfigError, match=cause):
        app.load(**files(pems, **changes)).note.send("never")
