"""Payloads in a folder that all processes share."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from jobs.core.settings import Settings
from jobs.payloads.files import Files


class Folder(Files):
    """The folder itself is never made, so a share that is not there counts as an outage."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._root = Path("/", unquote(settings.payload_url.removeprefix("file://").partition("/")[2]))
        self._base = self._root / settings.namespace

    def put(self, name: str, data: bytes) -> None:
        path = self._base / name
        partial = path.with_name(f".{secrets.token_hex(8)}")
        with self._reaching():
            for folder in (self._base, path.parent):
                if not folder.is_dir():
                    folder.mkdir(exist_ok=True)
                    _sync(folder.parent)
            try:
                partial.write_bytes(data)
                _sync(partial)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            _sync(path.parent)

    def get(self, name: str) -> bytes | None:
        with self._reaching(), self._unless_missing():
            return (self._base / name).read_bytes()
        return None

    def delete(self, name: str) -> None:
        with self._reaching(), self._unless_missing():
            (self._base / name).unlink()

    def list(self, folder: str, prefix: str = "") -> dict[str, float]:
        found = {}
        with self._reaching(), self._unless_missing(), os.scandir(self._base / folder) as entries:
            for entry in (each for each in entries if each.name.startswith(prefix)):
                with self._unless_missing():
                    found[entry.name] = entry.stat().st_mtime
        return found

    @contextmanager
    def _unless_missing(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self._root.stat()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
