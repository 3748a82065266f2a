"""What a worker says when RabbitMQ goes and returns."""

import pytest

from support import wait_until


@pytest.mark.slow
def test_each_outage_is_one_warning_and_one_line_on_recovery(app, proxy):
    app.write("""
        import pathlib, time, jobs, ledger

        @jobs.actor(min_backoff="1ms")
        def work(gate):
            ledger.record("started", gate=gate)
            while not pathlib.Path(gate).exists():
                time.sleep(0.01)
            ledger.record("ended", gate=gate)
    """)
    way = proxy(app.broker_url)
    worker, work = app.worker(env={"JOBS_BROKER_URL": way.url}), app.load().work
    for count, gate in enumerate(["first", "second"], 1):
        work.send(gate)
        app.wait_for("started", gate=gate)
        way.refuse()
        wait_until(lambda count=count: worker.log.count("Trying again") == count)
        (app.directory / gate).touch()
        app.wait_for("ended", gate=gate)
        app.cli(
            "status", env={"JOBS_BROKER_URL": way.url, "JOBS_SEND_TIMEOUT": "1s"}
        )  # Both links try meanwhile.
        way.resume()
        app.wait_for("ended", 2, gate=gate)
        assert (worker.log.count("WARNING"), worker.log.count("RabbitMQ is back")) == (count, count)
