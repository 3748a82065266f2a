"""MySQL on loopback, in the shape of the servers in jobs.dev."""

import getpass
import signal
import subprocess
import uuid
from contextlib import closing
from urllib.parse import urlsplit

import pymysql

from jobs.dev.process import HOST, Server
from jobs.dev.programs import install


def connect(url):
    parts = urlsplit(url)
    place = {"host": parts.hostname, "port": parts.port, "user": parts.username, "database": parts.path[1:]}
    return pymysql.connect(**place, autocommit=True)


class MySQL(Server):
    """It never syncs to disk, and is killed at its end."""

    stop_signal = signal.SIGKILL

    def __init__(self, directory):
        self.prefix = install("mysql-server=8.4")
        super().__init__(directory)
        self.url = self._url("mysql")

    def create_database(self):
        """Return the URL of a new, empty database."""
        name = f"test_{uuid.uuid4().hex}"
        self._execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def drop_database(self, url):
        """It goes with the server. DROP would wait for every client's transaction."""

    def prepare(self):
        super().prepare()
        if not (self.directory / "data").exists():
            done = subprocess.run([*self._mysqld(), "--initialize-insecure"], capture_output=True)
            assert done.returncode == 0, done.stderr.decode()

    def command(self):
        network = [f"--bind-address={HOST}", f"--port={self.port}", "--socket=socket", "--mysqlx=off"]
        return [*self._mysqld(), *network]

    def is_ready(self):
        try:
            self._execute("SELECT 1")
        except pymysql.OperationalError:
            return False
        return True

    def _mysqld(self):
        place = [f"--datadir={self.directory / 'data'}", f"--user={getpass.getuser()}"]
        quick = ["--skip-log-bin", "--innodb-flush-log-at-trx-commit=0", "--innodb-flush-method=nosync"]
        return [str(self.prefix / "bin/mysqld"), "--no-defaults", *place, *quick, "--performance-schema=off"]

    def _url(self, database):
        return f"mysql://root@{HOST}:{self.port}/{database}"

    def _execute(self, statement):
        with closing(connect(self.url)) as connection:
            connection.cursor().execute(statement)
