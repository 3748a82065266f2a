"""A dead letter as an operator sees it, and letters grouped by their error."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from jobs.core import encryption, references, sensitive
from jobs.core.dead_letter import EARLIER, Story
from jobs.core.errors import InvalidJob
from jobs.core.events import envelope as events

# What differs between two occurrences of one fault: UUIDs, hexadecimal ids, mail addresses and numbers.
# An HTTP status tells faults apart, and stays.
_PARTICULARS = re.compile(
    r"(?P<kept>\b(?:http|status|error|code)[ :=]{1,2}[1-5]\d\d\b|\b[45]\d\d (?:client|server) error)"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b|\b0x[0-9a-f]+\b|\b(?=[a-f]*\d)[0-9a-f]{8,}\b"
    r"|\b[\w.+-]{1,64}@[\w.-]+\w|\d+(?:[.,:]\d+)*",
    re.IGNORECASE,
)
_LONGEST_PATTERN = 200


class Letter(Story, frozen=True, kw_only=True):
    """A job that went dead: its story, and its bytes, decrypted and with sensitive arguments hidden.

    A large job's bytes are in the file that `payload` names. While it is `abridged`, `body` is only their
    summary, and there are no arguments.
    """

    body: bytes
    payload: str | None = None
    abridged: bool = False

    @property
    def topic(self) -> str | None:
        """None unless it is an event."""
        return self._field("topic", str)  # type: ignore[no-any-return]

    @property
    def args(self) -> list[Any] | None:
        """An event's body counts as its one argument."""
        return self._field("args", list)  # type: ignore[no-any-return]

    @property
    def kwargs(self) -> dict[str, Any] | None:
        return self._field("kwargs", dict)  # type: ignore[no-any-return]

    @property
    def options(self) -> dict[str, Any] | None:
        return self._field("options", dict)  # type: ignore[no-any-return]

    @property
    def group(self) -> str:
        """The key that it shares with letters of the same queue, actor, reason and kind of error."""
        return _key(self.queue, self.actor, self.reason, pattern_of(self.error))

    @property
    def version(self) -> str:
        """What tells this letter from any other that its job has been, or will be."""
        story = msgspec.json.encode((self.id, self.queue, self.died_at))
        return hashlib.sha256(story + (self.payload.encode() if self.payload else self.body)).hexdigest()[:12]

    @property
    def earlier(self) -> list[Letter]:
        """The letters that it was before a replay changed it, oldest first."""
        try:
            return msgspec.convert((self.options or {}).get(EARLIER, []), list[Letter])
        except msgspec.ValidationError:  # The option is the sender's own, and stays in `options`.
            return []

    def as_dict(self) -> dict[str, Any]:
        """Plain JSON values. The bytes are under `body`, or under `body_base64` if they are not UTF-8."""
        fields = {name: getattr(self, name) for name in Story.__struct_fields__}
        job = self._document()
        fields |= {"group": self.group} | {name: job.get(name) for name in ("topic", "args", "kwargs")}
        earlier = self.earlier if EARLIER.encode() in self.body else []
        fields |= {"version": self.version, "earlier": [each.as_dict() for each in earlier]}
        if self.payload:
            fields |= {"payload": self.payload, "abridged": self.abridged}
        try:
            return fields | {"body": self.body.decode()}
        except UnicodeDecodeError:
            return fields | {"body": None, "body_base64": base64.b64encode(self.body).decode()}

    def _field(self, name: str, kind: type) -> Any:
        value = self._document().get(name)
        return value if isinstance(value, kind) else None

    def _document(self) -> dict[str, Any]:
        if self.reason == "malformed":  # It may nest too deeply to be written out again.
            return {}
        try:
            document = msgspec.json.decode(self.body, type=dict)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return {}
        if self.abridged:  # Nobody must take these for the arguments, and replay the job with them.
            return {name: document.get(name) for name in ("topic", "options")}
        if "actor_name" in document:
            return document | {"topic": None}
        return document | {"args": [document.get("body")], "kwargs": {}} if "topic" in document else {}


def decrypted(story: Story, body: bytes, payload: bytes | None = None) -> Letter:
    """With its real arguments, if this process can read them. What no worker could read stays as it is."""
    name = None
    if (reference := references.read(body)) is not None:
        name, body = reference.name, payload or reference.summary
    if story.reason != "malformed":
        with suppress(InvalidJob):
            body = events.from_stored(body) if ":" in story.queue else encryption.decrypt(body)
    return Letter(
        **msgspec.structs.asdict(story), body=body, payload=name, abridged=bool(name and not payload)
    )


def shown(letter: Letter, places: Sequence[str]) -> Letter:
    return msgspec.structs.replace(letter, body=sensitive.hide_in_body(letter.body, places))


class Group(msgspec.Struct, kw_only=True):
    """Letters that died alike. `example` is the id of the newest."""

    key: str
    queue: str
    actor: str | None
    reason: str
    error: str
    count: int
    first_died_at: float
    last_died_at: float
    example: str


def group_letters(letters: Iterable[Letter]) -> list[Group]:
    """The largest group comes first."""
    groups: dict[str, Group] = {}
    for letter in letters:
        key = letter.group
        group = groups.get(key) or groups.setdefault(key, _empty_group(letter))
        group.count += 1
        group.first_died_at = min(group.first_died_at, letter.died_at)
        if letter.died_at > group.last_died_at:
            group.last_died_at, group.example = letter.died_at, letter.id
    return sorted(groups.values(), key=lambda group: (-group.count, group.key))


@lru_cache(maxsize=256)
def pattern_of(error: str) -> str:
    """An error's first line, with a `#` for each id and number."""
    line = error.strip().partition("\n")[0][: 2 * _LONGEST_PATTERN]
    return _PARTICULARS.sub(lambda found: found["kept"] or "#", line)[:_LONGEST_PATTERN]


@lru_cache(maxsize=256)
def _key(*parts: str | None) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:10]


def _empty_group(letter: Letter) -> Group:
    return Group(
        key=letter.group,
        queue=letter.queue,
        actor=letter.actor,
        reason=letter.reason,
        error=pattern_of(letter.error),
        count=0,
        first_died_at=letter.died_at,
        last_died_at=letter.died_at,
        example=letter.id,
    )
