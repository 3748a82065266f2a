"""Where `store_results=True` keeps results, unless the application brings its own Results middleware."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import dramatiq
from dramatiq.results import ResultBackend
from dramatiq.results.backends.redis import RedisBackend

from jobs.core import encryption
from jobs.core.conversion import to_wire

if TYPE_CHECKING:
    from jobs.app.broker import Broker


class _Encrypting(dramatiq.Encoder):
    def encode(self, data: Any) -> bytes:
        return encryption.encrypt(dramatiq.get_encoder().encode(data))

    def decode(self, data: bytes) -> Any:
        return dramatiq.get_encoder().decode(encryption.decrypt(data))


class RedisResults(ResultBackend):
    """Dramatiq's Redis backend, on whichever server and namespace the settings name at the time."""

    def __init__(self, broker: Broker) -> None:
        super().__init__()
        self._broker = broker

    def get_result(self, message: Any, *, block: bool = False, timeout: int | None = None) -> Any:
        return self._on(self._broker.store.patient).get_result(message, block=block, timeout=timeout)

    def store_result(self, message: Any, result: Any, ttl: int) -> None:
        wire = to_wire(result)
        self._broker.store.call(lambda client: self._on(client).store_result(message, wire, ttl))

    def store_exception(self, message: Any, exception: Exception, ttl: int) -> None:
        if secrets := getattr(message, "secrets", None):  # Only its class's name and its text are stored.
            exception = type(type(exception).__name__, (Exception,), {})(secrets.hide(str(exception)))
        self._broker.store.call(lambda client: self._on(client).store_exception(message, exception, ttl))

    def _on(self, client: Any) -> RedisBackend:
        return RedisBackend(
            client=client,
            encoder=_Encrypting(),
            namespace=self._broker.store.key("results"),
            use_namespace_prefix_keys=True,
        )
