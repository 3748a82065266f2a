"""What the measurements share when they write their figures into the docs."""

import os
import platform
import re
import statistics
import subprocess
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks import ROOT
from jobs.dev.servers import DEFAULT_RABBITMQ_VERSION

DOCS = ROOT / "docs"
RESULTS = ROOT / "benchmarks" / "results"


def commit() -> str:
    done = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    return done.stdout.strip() or "unknown"


def conditions(*packages: str, broker: str = "") -> str:
    """A sentence on when and where a measurement is taken. Call it before the work, for the load average."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    software = [
        f"Python {platform.python_version()}",
        broker or f"RabbitMQ {os.environ.get('RABBITMQ_VERSION') or DEFAULT_RABBITMQ_VERSION}",
        *(f"{package} {version(package)}" for package in packages),
    ]
    return (
        f"Measured on {datetime.now(UTC):%Y-%m-%d} at commit `{commit()}`, on "
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}) with "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, shared by the servers and the clients. "
        f"The load average at the start was {os.getloadavg()[0]:.1f}. {', '.join(software)}."
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def number(value: float) -> str:
    """Three significant digits, which is more than any figure here deserves."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:g}"


def spread(runs: list[float], unit: str = "") -> str:
    """The median, with the lowest and the highest."""
    median = number(statistics.median(runs)) + unit
    return median if len(runs) == 1 else f"{median} ({number(min(runs))} to {number(max(runs))})"


def rewrite(page: Path, section: str, text: str) -> None:
    """Replace what stands between `<!-- section -->` and `<!-- /section -->`."""
    opening, closing = f"<!-- {section} -->", f"<!-- /{section} -->"
    before, _, rest = page.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"{page} has no section between {opening} and {closing}.")
    page.write_text(f"{before}{opening}\n{text}\n{closing}{after}")
