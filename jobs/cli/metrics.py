"""`jobsctl metrics`"""

from __future__ import annotations

import signal
import sys
import threading

import click
from prometheus_client import CollectorRegistry, generate_latest

from jobs.app import loader
from jobs.core import logs
from jobs.monitoring.queues import QueueMetrics
from jobs.monitoring.server import listen


@click.command("metrics")
@click.argument("modules", nargs=-1, metavar="[MODULE...]")
@click.option("--http", metavar="HOST:PORT", help="Serve /metrics, /healthz and /readyz until stopped.")
def command(modules: tuple[str, ...], http: str | None) -> None:
    """Print or serve the queue metrics in Prometheus's format. Name a module if it calls jobs.configure()."""
    loader.load(modules, discover=False).settings  # noqa: B018  Bad settings end the command here.
    metrics = QueueMetrics()
    if http is None:
        if problem := metrics.problem():
            raise click.ClickException(problem)
        registry = CollectorRegistry()
        registry.register(metrics)
        click.echo(generate_latest(registry), nl=False)
        return
    logs.set_up()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    listen(http, [metrics], health=lambda: None, ready=metrics.problem)
    threading.Event().wait()
