"""A run's record as its function reads it, and the records that a worker keeps at hand."""

from __future__ import annotations

from collections import OrderedDict
from functools import cached_property
from typing import Any

import msgspec
from dramatiq import Actor, Message

from jobs.core import encoder, envelope
from jobs.core.arguments import Signature, decode_result, restore_result
from jobs.core.conversion import from_wire, to_wire
from jobs.core.parameters import positional_names
from jobs.core.runs import Run, Step

_SHORTEST_KEPT = 10  # A shorter record is read as fast as its tail.
_MOST_BYTES_KEPT = 64 * 2**20
_BYTES_OF_AN_ENTRY = 1000


class Entry:
    """A recorded step, with what is decoded once for all replays."""

    def __init__(self, step: Step) -> None:
        self.step = step

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return {} if self.step.arguments is None else dict(decode_result(self.step.arguments))

    @cached_property
    def _json(self) -> bytes:
        return encoder.from_stored(self.step.result or "null")

    def result(self, actor: object = None) -> Any:
        """A new copy each time, as the function may change it."""
        wire = msgspec.json.decode(self._json)
        return wire if actor is None else restore_result(actor, wire)

    def message(self) -> Message[Any]:
        assert self.step.body is not None
        return envelope.decode(bytes(self.step.body))

    def changed_argument(self, actor: Actor[Any, Any] | None, given: dict[str, Any]) -> str | None:
        """The first that has another value now. A parameter may be added or removed."""
        if given == (recorded := self.arguments):
            return None
        signature = getattr(actor, "signature", None)
        kinds = signature.annotations if isinstance(signature, Signature) else {}
        shared = (name for name in given if name in recorded)
        return next(
            (name for name in shared if not _same(given[name], recorded[name], kinds.get(name, Any))), None
        )


def by_name(actor: Actor[Any, Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, each under its parameter or else its position."""
    names = positional_names(actor)
    if len(args) > len(names):
        names = [*names, *map(str, range(len(names), len(args)))]
    return dict(zip(names, args, strict=False), **kwargs)


def _same(given: Any, recorded: Any, kind: Any) -> bool:
    """As the step would get them, so neither a set's order nor a model's new field with a default counts."""
    try:
        wire = msgspec.json.decode(msgspec.json.encode(to_wire(given)))
        return bool(wire == recorded or from_wire(wire, kind) == from_wire(recorded, kind))
    except Exception:  # A model's own validator may raise anything.
        return False


class KeptRecords:
    """The part of each busy run's record that can no longer change, so that a long loop reads only its tail."""

    def __init__(self) -> None:
        self._kept: OrderedDict[int, tuple[int, int, list[Entry]]] = OrderedDict()
        self._bytes = 0

    def take(self, run: Run) -> list[Entry]:
        epoch, size, entries = self._kept.pop(run.number, (run.epoch, 0, []))
        self._bytes -= size
        return entries if epoch == run.epoch else []

    def keep(self, run: Run, epoch: int, entries: list[Entry]) -> None:
        """Call it only once they are committed, and all but a last wait have ended."""
        if run.state not in ("running", "waiting") or len(entries) < _SHORTEST_KEPT:
            return
        entries = entries[:-1] if entries[-1].step.state == "waiting" else entries
        size = run.size + len(entries) * _BYTES_OF_AN_ENTRY
        self._kept[run.number] = epoch, size, entries
        self._bytes += size
        while self._bytes > _MOST_BYTES_KEPT and len(self._kept) > 1:
            self._bytes -= self._kept.popitem(last=False)[1][1]
