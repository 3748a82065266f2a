"""`jobsctl tail`"""

from __future__ import annotations

import json
import signal
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Queue
from typing import Any

import click

from jobs.app import loader
from jobs.cli import values
from jobs.core import logs
from jobs.events import Event, listen


@click.command("tail")
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option("--where", type=values.json_object, metavar="JSON", help="A filter policy for the attributes.")
@click.option("--where-body", type=values.json_object, metavar="JSON", help="A filter policy for the body.")
@click.option("--count", "-n", type=click.IntRange(min=1), help="Stop after this many events.")
@click.option("--json", "as_json", is_flag=True, help="Print each event as one line of JSON.")
@values.module_option
def command(
    patterns: tuple[str, ...], count: int | None, as_json: bool, modules: tuple[str, ...], **filters: Any
) -> None:
    """Print the events that match, or all events, from now on. Quote a pattern: 'orders.*'."""
    loader.load(modules, discover=False)
    logs.set_up("warning")
    patterns = patterns or ("#",)
    events: Queue[Event[Any]] = Queue(maxsize=100)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(patterns, events.put, **filters):
        click.echo(f"Listening to {', '.join(patterns)}. Press Ctrl-C to stop.", err=True)
        for event in islice(iter(events.get, None), count):
            click.echo(_as_json(event) if as_json else _as_text(event))


def _as_json(event: Event[Any]) -> str:
    return json.dumps(vars(event) | {"timestamp": event.timestamp.isoformat()})


def _as_text(event: Event[Any]) -> str:
    spell = partial(json.dumps, ensure_ascii=False)
    words = [event.timestamp.isoformat(timespec="milliseconds"), spell(event.topic)[1:-1], spell(event.body)]
    words += [f"{name}={spell(value)}" for name in ("attributes", "key") if (value := getattr(event, name))]
    return logs.printable("  ".join(words))
