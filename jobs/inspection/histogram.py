"""Times counted in buckets that grow by a fixed ratio, so that histograms add up."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import msgspec

from jobs.core.counters import BUCKETS

_SMALLEST = 0.0001
_PER_DOUBLING = 4


def bucket_of(seconds: float) -> int:
    """Bucket n holds the times up to 0.1 ms * 2^(n/4)."""
    return math.ceil(_PER_DOUBLING * math.log2(seconds / _SMALLEST)) if seconds > _SMALLEST else 0


def refine(counts: Sequence[int], seconds: float) -> Counter[int]:
    """Move one second's counts from a worker's wide buckets to ours, placed so as to add up to `seconds`."""
    bounds = zip((0, *BUCKETS), (*BUCKETS, math.inf), counts, strict=True)
    filled = [(low, high, (low + min(high, 3 * low or high)) / 2, n) for low, high, n in bounds if n > 0]
    guessed = sum(middle * n for _, _, middle, n in filled)
    fine = Counter[int]()
    for low, high, middle, n in filled:
        fine[bucket_of(max(low, min(middle * seconds / guessed, high)))] += n
    return fine


class Histogram(msgspec.Struct):
    buckets: dict[int, int] = {}

    @property
    def count(self) -> int:
        return sum(self.buckets.values())

    def add(self, bucket: int, count: int) -> None:
        self.buckets[bucket] = self.buckets.get(bucket, 0) + count

    def quantile(self, share: float) -> float | None:
        """The time that this share of the jobs stayed within. None if there were no jobs."""
        remaining = share * self.count
        for bucket, count in sorted(self.buckets.items()):
            remaining -= count
            if remaining <= 0:
                return float(_SMALLEST * 2 ** ((bucket - 0.5) / _PER_DOUBLING))
        return None
