"""Shared memory in which a process posts what it runs. Its parent can read it even if it is frozen or dead."""

from __future__ import annotations

import mmap
import os
import struct
import tempfile

_SLOT = struct.Struct("d400p")
_DEADLINE = struct.Struct("d")
_ON_LOOP = struct.Struct("256p")
_REPLAYED = struct.Struct("q")
_HEAD = _ON_LOOP.size + 8 + _REPLAYED.size  # Then comes a slot for each thread, and one for the event loop.


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, slots: int) -> Board:
        with tempfile.TemporaryFile() as file:
            file.truncate(_HEAD + slots * _SLOT.size)
            return cls(os.dup(file.fileno()))

    def post(self, slot: int, deadline: float, identity: str) -> None:
        """The deadline is on the monotonic clock, which all processes of a host share."""
        _SLOT.pack_into(self._memory, _HEAD + slot * _SLOT.size, deadline, identity.encode())

    def clear(self, slot: int) -> None:
        _DEADLINE.pack_into(self._memory, _HEAD + slot * _SLOT.size, 0.0)

    def deadlines(self) -> list[tuple[float, str]]:
        slots = _SLOT.iter_unpack(self._memory[_HEAD:])
        return [(deadline, identity.decode(errors="replace")) for deadline, identity in slots if deadline]

    def post_on_loop(self, identity: str) -> None:
        _ON_LOOP.pack_into(self._memory, 0, identity.encode())

    def on_loop(self) -> str:
        """The redelivered job whose code the event loop is running, if any."""
        return str(_ON_LOOP.unpack_from(self._memory)[0], errors="replace")

    def post_replayed(self, run: int) -> None:
        _REPLAYED.pack_into(self._memory, _HEAD - _REPLAYED.size, run)

    def replayed(self) -> int:
        """The number of the run whose workflow's function is running, or 0."""
        return int(_REPLAYED.unpack_from(self._memory, _HEAD - _REPLAYED.size)[0])

    def relieve(self) -> None:
        """The parent's word that a successor takes the ordinary work."""
        self._memory[_ON_LOOP.size] = True

    @property
    def relieved(self) -> bool:
        return bool(self._memory[_ON_LOOP.size])

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
