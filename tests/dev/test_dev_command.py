"""`jobsctl dev`, on configured servers and on its own."""

import re
import socket
from contextlib import ExitStack, suppress

import pytest

from jobs.dev.process import free_port, is_listening
from jobs.dev.programs import cache_directory
from support import wait_until

TASKS = "import jobs, ledger\n@jobs.actor\ndef greet(): ledger.record({word!r})\n"


@pytest.mark.slow
def test_it_uses_configured_servers_and_reloads_the_worker(app):
    app.write(TASKS.format(word="old"))
    port = free_port()
    dev = app.start_cli("dev", "tasks", "--bind", f"127.0.0.1:{port}")
    dev.wait_for_log("Worker ready")
    assert dev.log.count("using the configured one") == 2
    app.write(TASKS.format(word="new"))
    dev.wait_for_log("Worker ready", 2)
    app.load().greet.send()
    app.wait_for("new")
    wait_until(lambda: is_listening(port))
    assert dev.stop() == 0
    assert not is_listening(port)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_it_starts_and_stops_its_own_servers_and_avoids_taken_ports(app, tmp_path):
    app.write(TASKS.format(word="greeted"))
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "programs").symlink_to(cache_directory() / "programs")
    with ExitStack() as taken:
        for usual in (5672, 6379):
            with suppress(OSError):
                taken.enter_context(socket.create_server(("127.0.0.1", usual)))
        env = {"JOBS_BROKER_URL": None, "JOBS_REDIS_URL": None, "XDG_CACHE_HOME": tmp_path}
        dev = app.start_cli("dev", "tasks", "--bind", f"127.0.0.1:{free_port()}", env=env)
        dev.wait_for_log("Worker ready", timeout=200)
    urls = dict(re.findall(r"export (\w+)=(\S+)", dev.log))
    assert set(urls) == {"JOBS_BROKER_URL", "JOBS_REDIS_URL", "JOBS_DATABASE_URL"}
    app.cli("send", "greet", env=urls, check=True)
    app.wait_for("greeted")
    assert dev.stop() == 0
    del urls["JOBS_DATABASE_URL"]
    assert not any(is_listening(int(re.search(r":(\d+)", url)[1])) for url in urls.values())


@pytest.mark.slow
def test_it_starts_an_emulator_of_sqs(make_app, redis_url, tmp_path):
    app = make_app(None, redis_url)
    app.write(TASKS.format(word="greeted"))
    options = ["--broker", "sqs", "--bind", f"127.0.0.1:{free_port()}"]
    dev = app.start_cli("dev", "tasks", *options, env={"XDG_CACHE_HOME": tmp_path})
    dev.wait_for_log("Worker ready", timeout=120)
    app.cli("send", "greet", env=dict(re.findall(r"((?:AWS|JOBS)_\w+)='?([^\s']+)", dev.log)), check=True)
    app.wait_for("greeted")
    assert dev.stop() == 0
