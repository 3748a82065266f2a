"""Loads a release's samples into real servers, as if the release had stopped a moment ago.

Leases, turns, heartbeats and expiries are times, which would all have passed. So each time in a sample is moved
on by the age of the recording, and a test sees the same in any year. Nothing else in a sample is changed.
"""

import json
import re
import time
from contextlib import ExitStack, closing, contextmanager

from compatibility.stored import broker, keys, tables

from support.app import App
from support.cleaning import clean_broker, clean_redis

NAMESPACE = "stored"
_DAY = 86400
_TIME = re.compile(r"(?<![\w.])(\d{10})(\d{3})?(?!\w)")  # Seconds or milliseconds since the epoch.
_MINUTE = re.compile(r"(:(?:minute|depths):)(\d+)")


def moved(sample, recorded_at, seconds):
    def move_time(found):
        near = -_DAY < int(found[1]) - recorded_at < 500 * _DAY
        return f"{int(found[1]) + seconds}{found[2] or ''}" if near else found[0]

    text = _TIME.sub(move_time, json.dumps(sample))
    return json.loads(_MINUTE.sub(lambda found: f"{found[1]}{int(found[2]) + seconds // 60}", text))


@contextmanager
def loaded(release, directory, rabbitmq, redis_url, part="core"):
    """An app with the release's program. `ids` names its jobs, and `keys` is what went into Redis."""
    with ExitStack() as stack:
        stack.callback(clean_redis, redis_url, NAMESPACE)
        stack.callback(clean_broker, rabbitmq, NAMESPACE)
        app = stack.enter_context(closing(App(directory, rabbitmq.url, redis_url, NAMESPACE)))
        release.copy_program(app)
        with app.channel() as channel, keys.connect(app) as client:
            broker.declare(channel, release.read("topology"))
            notes = release.read(f"{part}/notes")
            then, age = notes["recorded_at"], int(time.time()) - notes["recorded_at"]
            app.ids = notes["ids"]
            app.keys, app.messages, rows = (
                moved(release.read(f"{part}/{name}"), then, age) for name in ("redis", "messages", "tables")
            )
            tables.put(directory / "shop.sqlite3", rows)
            keys.put(client, app.keys)
            broker.put(channel, app.messages)
        yield app
