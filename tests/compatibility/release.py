"""The recorded releases. Each has a folder under releases/, which never changes once it is recorded."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


@dataclass(frozen=True)
class Release:
    folder: Path

    def __str__(self):
        return f"release-{self.folder.name}"

    @property
    def commit(self):
        return (self.folder / "commit.txt").read_text().strip()

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def write(self, name, value):
        (self.folder / f"{name}.json").write_text(_lines(value) + "\n")

    def copy_program(self, app):
        """Give the app the modules that were written against this release."""
        shutil.copytree(self.folder / "program", app.directory, dirs_exist_ok=True)

    def unpack(self, directory):
        """Put the release's code into an empty directory, and return the variables that make Python use it."""
        archive = subprocess.run(["git", "archive", self.commit], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, (
            f"This needs the commit {self.commit} of {self}, and so a full git clone. In a shallow one, run "
            f"`git fetch --unshallow`. Git said: {archive.stderr.decode()}"
        )
        subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
        return {"PYTHONPATH": str(directory)}


def _lines(value, depth=0):
    """JSON with a line for each entry of the two outer levels, so that it reads and compares well."""
    if depth == 2 or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    if isinstance(value, dict):
        ends, entries = "{}", [f"{json.dumps(key)}: {_lines(each, depth + 1)}" for key, each in value.items()]
    else:
        ends, entries = "[]", [_lines(each, depth + 1) for each in value]
    margin = "\n" + "  " * depth
    return ends[0] + ",".join(f"{margin}  {entry}" for entry in entries) + margin + ends[1]


RELEASES = [Release(path.parent) for path in sorted(HERE.glob("releases/*/commit.txt"))]
assert RELEASES, "No release is recorded."
