"""Our names on AWS, which allows 80 letters, digits, dashes and underscores.

A name that does not fit is shortened and gets a hash. A double dash occurs only in front of what we add.
"""

from __future__ import annotations

import hashlib
import re
from functools import lru_cache

_LONGEST = 80 - len("--ordered.fifo")
_PLAIN = re.compile(r"\w+(?:-\w+)*", re.ASCII)
_GROUP_ID = re.compile(r"(?!sha256:)[!-~]{1,128}")
_SUFFIXES = {"main": "", "urgent": "--urgent", "ordered": "--ordered.fifo", "dead": "--dead"}


class Names:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        # No namespace's prefix begins another's, so that a right on "jobs-*" covers "jobs" alone.
        bare = f"{namespace.replace('-', '_')}_{digest(namespace, 8)}" if "-" in namespace else namespace
        self.prefix = f"{bare}-"
        self.delayed = f"{bare}--delayed"
        self.topic, self.keyed_topic = f"{bare}--events", f"{bare}--events.fifo"
        self.privates = f"{bare}--private-"

    def queue(self, name: str, part: str = "main") -> str:
        return _base(self.prefix, name) + _SUFFIXES[part]

    def private(self, owner: str) -> str:
        """How the private queues of a broadcast, or of the listeners, begin."""
        return f"{self.privates}{digest(owner, 8)}-"


@lru_cache(maxsize=4096)
def _base(prefix: str, name: str) -> str:
    if _PLAIN.fullmatch(name) and len(prefix + name) <= _LONGEST:
        return prefix + name
    mark = f"--{digest(name, 12)}"
    return (prefix + re.sub(r"\W", "_", name, flags=re.ASCII))[: _LONGEST - len(mark)] + mark


def group_id(key: str) -> str:
    """A key as a message group, which takes 128 printable ASCII characters."""
    return key if _GROUP_ID.fullmatch(key) else f"sha256:{digest(key, 64)}"


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]
