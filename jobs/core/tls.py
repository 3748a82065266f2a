"""The files for TLS with a private certificate authority, or with a client certificate."""

from __future__ import annotations

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from jobs.core.errors import ConfigError


@dataclass(frozen=True)
class TlsFiles:
    """The settings `<server>_ca_file`, `<server>_cert_file` and `<server>_key_file`."""

    server: str
    ca: str | None
    cert: str | None
    key: str | None

    def context(self) -> ssl.SSLContext:
        """It verifies the server's certificate and host name."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        with self._loading(ca=self.ca):
            context.load_verify_locations(self.ca) if self.ca else context.load_default_certs()
        if self.cert:
            with self._loading(cert=self.cert, key=self.key):
                context.load_cert_chain(self.cert, self.key, _no_password)
        return context

    def check_scheme(self, url: str, secure: str) -> None:
        """The files would have no effect on a URL without TLS."""
        if not url.startswith(f"{secure}://"):
            raise ConfigError(
                f"{self.server}_{'ca' if self.ca else 'cert'}_file is set, so {self.server}_url must start with "
                f"{secure}://."
            )

    @contextmanager
    def _loading(self, **paths: str | None) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            # A key that was pasted in place of its path must not reach a log.
            named = " with ".join(f"{self.server}_{kind}_file" for kind, path in paths.items() if path)
            raise ConfigError(f"{named} cannot be loaded: {error}. Give the path of a PEM file.") from None


def read_tls_files(server: str, get: Callable[[str], object]) -> TlsFiles | None:
    """None if none of the three is set."""

    def path(kind: str) -> str | None:
        if not isinstance(value := get(f"{server}_{kind}_file"), str | os.PathLike):
            raise ConfigError(f"{server}_{kind}_file must be a path, and is a {type(value).__name__}.")
        return os.fsdecode(value).strip() or None

    files = TlsFiles(server, path("ca"), path("cert"), path("key"))
    if not (files.ca or files.cert or files.key):
        return None
    if files.key and not files.cert:
        raise ConfigError(f"{server}_key_file needs a {server}_cert_file.")
    return files


def _no_password() -> NoReturn:
    """OpenSSL would ask at the terminal."""
    raise ValueError("the key is encrypted")
