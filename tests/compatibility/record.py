"""Records a release by running it: PYTHONPATH=tests .venv/bin/python -m compatibility.record NAME COMMIT

It writes releases/NAME. A new release starts with a copy of the latest one's program.
"""

import argparse
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from compatibility.release import HERE, RELEASES, ROOT, Release
from compatibility.stored import recording, recording_django
from compatibility.stored.samples import NAMESPACE
from compatibility.surface import reading

from jobs.dev.servers import RabbitMQ, Redis
from support.app import App
from support.cleaning import clean_broker, clean_redis


def begin(name, commit):
    release = Release(HERE / "releases" / name)
    commit = subprocess.check_output(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], cwd=ROOT)
    if not (release.folder / "program").exists():
        shutil.copytree(RELEASES[-1].folder / "program", release.folder / "program")
    (release.folder / "commit.txt").write_bytes(commit)
    return release


def record(release):
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        code = tempfile.mkdtemp(dir=scratch)
        variables = release.unpack(code)
        rabbitmq = stack.enter_context(RabbitMQ(scratch / "rabbitmq", management=True))
        redis = stack.enter_context(Redis(scratch / "redis"))

        def new_app(namespace):
            app = App(Path(tempfile.mkdtemp(dir=scratch)), rabbitmq.url, redis.url, namespace)
            app.env |= variables
            assert app.run("import jobs; print(jobs.__file__)").stdout.startswith(code)
            return closing(app)

        with new_app("surface") as app:
            release.write("surface", reading.of_the_code(app) | reading.of_the_servers(app))
        with new_app(NAMESPACE) as app:
            recording.record(release, app, rabbitmq)
        clean_broker(rabbitmq, NAMESPACE)
        clean_redis(redis.url, NAMESPACE)
        with new_app(NAMESPACE) as app:
            recording_django.record(release, app)
    shorten_tracebacks(release)


def shorten_tracebacks(release):
    """Leave only the names of the files, without the folders that they happened to be in."""
    for path in release.folder.rglob("*.json"):
        path.write_text(re.sub(r'(File \\+")/[^"\\]*/', r"\1", path.read_text()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("commit")
    for variable in [
        name for name in os.environ if name.startswith(("JOBS_", "SENTRY_", "OTEL_", "DJANGO_"))
    ]:
        del os.environ[variable]
    record(begin(**vars(parser.parse_args())))
