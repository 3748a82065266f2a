"""The servers, and a fresh application and database for each measurement."""

import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import jobs
from benchmarks import NO_STATISTICS
from jobs.database import lines
from jobs.dev.servers import RabbitMQ, Redis
from support.app import App
from support.postgres import PostgreSQL


class Rig(ExitStack):
    def __init__(self, postgres_config: Sequence[str] = ()) -> None:
        super().__init__()
        self._postgres_config = postgres_config

    def __enter__(self) -> "Rig":
        self._directory, self._numbers = (
            Path(self.enter_context(tempfile.TemporaryDirectory())),
            itertools.count(),
        )
        self.rabbitmq = self.enter_context(RabbitMQ(self._directory / "rabbitmq", config=NO_STATISTICS))
        self.redis = self.enter_context(Redis(self._directory / "redis"))
        self.postgres = self.enter_context(PostgreSQL(config=self._postgres_config))
        return self

    @contextmanager
    def app(self, source: str) -> Iterator[App]:
        (home := self._directory / f"app{next(self._numbers)}").mkdir()
        with closing(App(home, self.rabbitmq.url, self.redis.url, home.name)) as app:
            url = app.env["JOBS_DATABASE_URL"] = self.postgres.create_database()
            app.write(source)
            yield app
        self.postgres.drop_database(url)


def held() -> int:
    return sum(each.held for each in lines.backlogs(jobs.configure().database).values())


def send_all(actor, arguments) -> None:
    with jobs.bulk():
        for each in arguments:
            actor.send(*each)
