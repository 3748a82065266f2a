"""`encryption_keys`: whatever holds an argument, an event or a result is stored as a Fernet token."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import AnyStr

from jobs.core.errors import ConfigError, InvalidJob

PREFIX = "jobs:fernet:"
_PREFIX = PREFIX.encode()
_PLAIN = "plain"  # As the first key, it has a process read with the others, and encrypt nothing.
_KEY = re.compile(r"[\w+/-]{43}=?", re.ASCII)
_SETTING = "encryption_keys (JOBS_ENCRYPTION_KEYS)"


class _Key:
    """Its `id` is stored with what it encrypts, and is all of it that may be shown."""

    def __init__(self, text: str) -> None:
        try:
            from cryptography.fernet import Fernet, InvalidToken
        except ImportError as error:
            raise ConfigError(f"{_SETTING} needs the extra jobs[encryption]: {error}.") from None
        secret = base64.b64decode(text.replace("-", "+").replace("_", "/").rstrip("=") + "=")
        self.id = hashlib.sha256(secret).hexdigest()[:8].encode()
        self._fernet, self._invalid = Fernet(base64.urlsafe_b64encode(secret)), InvalidToken

    def encrypt(self, data: bytes) -> bytes:
        return b"%b%b:%b" % (_PREFIX, self.id, self._fernet.encrypt(data))

    def decrypt(self, token: bytes) -> bytes:
        try:
            return self._fernet.decrypt(token)
        except self._invalid:
            raise InvalidJob(f"It was changed after the key {self.id.decode()} encrypted it.") from None


_key = lru_cache(64)(_Key)
keys: Callable[[], Sequence[str]] = tuple  # The broker puts those of its settings here.


def read_keys(value: object) -> tuple[str, ...]:
    """The errors never quote a key."""
    if value == "":
        return ()
    listed = value if isinstance(value, list | tuple) else [value]
    texts = [each.decode("latin-1") if isinstance(each, bytes) else str(each) for each in listed]
    parts = [part.strip(" \t\r\n\"'") for text in texts for part in text.split(",")]
    for number, part in enumerate(parts, 1):
        if part == _PLAIN and number == 1 < len(parts):
            continue
        if not _KEY.fullmatch(part):
            raise ConfigError(
                f"{_SETTING}: key {number} of {len(parts)} is not 32 bytes in Base64. "
                "Make one with: openssl rand -base64 32"
            )
        _key(part)  # The extra may be missing.
    return tuple(parts)


def is_encrypted(data: bytes) -> bool:
    return data.startswith(_PREFIX)


def encrypt(data: AnyStr) -> AnyStr:
    """With no keys, it stays as it is."""
    if not (known := keys()) or known[0] == _PLAIN or not data:
        return data
    if isinstance(data, str):
        return _key(known[0]).encrypt(data.encode(errors="backslashreplace")).decode()
    return _key(known[0]).encrypt(data)


def decrypt(data: AnyStr) -> AnyStr:
    """What is not encrypted stays as it is. Raises InvalidJob."""
    if isinstance(data, str):
        return decrypt(data.encode()).decode() if data.startswith(PREFIX) else data
    if not data.startswith(_PREFIX):
        return data
    id, _, token = data.removeprefix(_PREFIX).partition(b":")
    for key in (_key(each) for each in keys() if each != _PLAIN):
        if key.id == id:
            return key.decrypt(token)
    name = id[:8].decode(errors="replace")
    raise InvalidJob(f"It is encrypted with the key {name}, which is not in {_SETTING}.")


def readable(text: str) -> str:
    """For people: the text, or why it cannot be read."""
    try:
        return decrypt(text)
    except InvalidJob as error:
        return f"({error})"
