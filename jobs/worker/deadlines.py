"""Shared memory in which a process posts its jobs' deadlines. Its parent can read it while a job holds the GIL."""

from __future__ import annotations

import mmap
import os
import struct
import tempfile

_SLOT = struct.Struct("d400p")
_DEADLINE = struct.Struct("d")


class Deadlines:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 0)

    @classmethod
    def create(cls, slots: int) -> Deadlines:
        with tempfile.TemporaryFile() as file:
            file.truncate(slots * _SLOT.size)
            return cls(os.dup(file.fileno()))

    def post(self, slot: int, deadline: float, identity: str) -> None:
        """The deadline is on the monotonic clock, which all processes of a host share."""
        _SLOT.pack_into(self._memory, slot * _SLOT.size, deadline, identity.encode())

    def clear(self, slot: int) -> None:
        _DEADLINE.pack_into(self._memory, slot * _SLOT.size, 0.0)

    def read(self) -> list[tuple[float, str]]:
        slots = _SLOT.iter_unpack(self._memory[:])
        return [(deadline, identity.decode(errors="replace")) for deadline, identity in slots if deadline]

    def close(self) -> None:
        self._memory.close()
        os.close(self.descriptor)
