"""The values of a fan-out, whichever store counts its members."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

Verdict = Literal["open", "complete", "closed", "unknown"]
OPTION = "fan_in"
MAX_MEMBERS = 1_000_000


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a member's option holds."""

    id: str
    index: Annotated[int, msgspec.Meta(ge=0, lt=MAX_MEMBERS)]
    gather: bool = False
    database: bool = False


@dataclass(frozen=True)
class DeadMember:
    index: int
    id: str
    actor: str
    reason: str
    error: str


@dataclass(frozen=True)
class Progress:
    total: int
    succeeded: int
    failed: int

    @property
    def pending(self) -> int:
        return self.total - self.succeeded - self.failed
