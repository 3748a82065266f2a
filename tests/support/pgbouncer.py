"""PgBouncer in transaction mode, in front of one of the tests' PostgreSQL servers."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from jobs.dev.process import HOST, Server
from jobs.dev.programs import SetupError, cache_directory
from support.postgres import ROOT_CACHE

# DISCARD ALL after every transaction, so that whatever leans on a session fails at once, and not by chance.
CONFIG = """
[databases]
* = host={host} port={behind} user=postgres

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
server_reset_query_always = 1
"""


def install():
    """The program, and its environment. conda-forge has none, so unless it is installed, Debian's is unpacked."""
    if found := shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer"):
        return found, {}
    if not shutil.which("apt-get"):
        raise SetupError("This test needs PgBouncer. Install it with the system's package manager.")
    prefix = (ROOT_CACHE if os.geteuid() == 0 else cache_directory()) / "programs/pgbouncer"
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / ".complete").exists():
            _unpack(prefix)
            (prefix / ".complete").touch()
    libraries = os.pathsep.join(map(str, prefix.glob("usr/lib/*-linux-*")))
    return str(prefix / "usr/sbin/pgbouncer"), {"LD_LIBRARY_PATH": libraries}


def _unpack(prefix):
    """apt works in a folder of its own, so it needs no root and leaves the system as it is."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if done.returncode != 0:
                raise SetupError(f"Could not fetch PgBouncer with {command[0]}: {done.stderr}")
            return done.stdout

        Path(folder, "lists/partial").mkdir(parents=True)
        private = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
        run("apt-get", *private, "update")
        libraries = re.findall(r"lib(?:event|c-?ares)\S*", run("apt-cache", *private, "depends", "pgbouncer"))
        run("apt-get", *private, "download", "pgbouncer", *libraries)
        for package in Path(folder).glob("*.deb"):
            run("dpkg", "--extract", package, prefix)


class PgBouncer(Server):
    stop_signal = signal.SIGKILL

    def __init__(self, postgres):
        self._postgres = postgres
        self._program, self._environment = install()
        super().__init__(postgres.directory / "pgbouncer")

    def create_database(self):
        """Return the URL of a new, empty database."""
        return self._postgres.create_database().replace(f":{self._postgres.port}/", f":{self.port}/")

    def drop_database(self, url):
        self._postgres.drop_database(url)

    def prepare(self):
        super().prepare()
        config = CONFIG.format(host=HOST, port=self.port, behind=self._postgres.port)
        (self.directory / "pgbouncer.ini").write_text(config)
        shutil.chown(self.directory, self._postgres.directory.stat().st_uid)

    def process_options(self):
        options = self._postgres.process_options()  # It too refuses to run as root.
        return options | {"env": options["env"] | self._environment}

    def command(self):
        return [self._program, "pgbouncer.ini"]
