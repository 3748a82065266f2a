"""moto's server as a script, mended where it would lose or reorder messages that AWS keeps.

moto changes a queue from many threads with no lock, so here requests take turns. Its long poll goes by the
message groups that were busy when it began, so here a long poll is a series of short ones. It counts a
whole queue several times for each message, so here it counts only when asked.
"""

import logging
import sys
import threading
import time
from collections.abc import Iterable
from typing import Any

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.sqs.models import Queue, SQSBackend
from werkzeug.serving import make_server

_turn = threading.Condition()
_short_poll = SQSBackend.receive_message
_counted = Queue.BASE_ATTRIBUTES
_uncounted = [name for name in _counted if not name.startswith("Approximate")]
_moto = DomainDispatcherApplication(create_backend_app)


def _long_poll(backend: SQSBackend, name: str, count: int, wait: int, *rest: Any) -> list[Any]:
    deadline = time.monotonic() + wait
    while True:
        in_flight = backend.get_queue(name).pending_messages
        in_flight -= {message for message in in_flight if message.visible}
        if (found := _short_poll(backend, name, count, 0, *rest)) or time.monotonic() >= deadline:
            return found
        _turn.wait(0.1)


def _application(environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
    with _turn:
        asked = environ.get("HTTP_X_AMZ_TARGET", "").endswith("GetQueueAttributes")
        Queue.BASE_ATTRIBUTES = _counted if asked else _uncounted
        try:
            return list(_moto(environ, start_response))
        finally:
            _turn.notify_all()


if __name__ == "__main__":
    SQSBackend.receive_message = _long_poll  # type: ignore[method-assign, assignment]
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    make_server(sys.argv[1], int(sys.argv[2]), _application, threaded=True).serve_forever()
