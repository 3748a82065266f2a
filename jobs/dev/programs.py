"""Programs from conda-forge, installed once into the user's cache."""

import fcntl
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from jobs.core.errors import Error


class SetupError(Error, RuntimeError):
    """A local program could not be installed or started."""


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "jobs"


def install(*specs: str, cache: Path | None = None) -> Path:
    """Return a prefix whose `bin` holds these packages, such as "etcd" or "rabbitmq-server=4.2.5".

    Only the first call for a set of packages uses the network.
    """
    cache = cache or cache_directory()
    prefix = cache / "programs" / _prefix_name(specs)
    # A prefix has its own path written into it, so it is built in place and marked, not renamed.
    complete = prefix / ".complete"
    if complete.exists():
        return prefix
    if importlib.util.find_spec("rattler") is None:
        raise SetupError(
            f"Installing {', '.join(specs)} needs py-rattler. "
            "Install jobs with its 'dev' extra, or run: pip install py-rattler"
        )
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            _download(specs, prefix, cache, lock.fileno())
            complete.touch()
    return prefix


def _prefix_name(specs: tuple[str, ...]) -> str:
    ordered = sorted(specs)
    digest = hashlib.sha256(repr((sys.platform, platform.machine(), ordered)).encode()).hexdigest()
    return re.sub(r"[^\w.]+", "-", ordered[0]) + "-" + digest[:8]


def _download(specs: tuple[str, ...], prefix: Path, cache: Path, lock: int) -> None:
    """Run py-rattler in a child, which keeps its threads out of a caller that may fork.

    The child shares the lock, so nobody else writes the prefix while an orphaned download goes on.
    """
    print(f"Installing {', '.join(specs)} from conda-forge into {prefix} (once)", file=sys.stderr)
    script = Path(__file__).with_name("download.py")
    command = [sys.executable, "-P", str(script), str(prefix), str(cache), *specs]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True, pass_fds=[lock])
    if child.returncode != 0:
        cause = child.stdout.strip() or f"the download ended with status {child.returncode}"
        raise SetupError(f"Could not install {', '.join(specs)} from conda-forge: {cause}")
