"""Which transaction a send joins, for each way of using SQLAlchemy."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

import jobs
from jobs.app import runtime
from jobs.contrib.sqlalchemy import add_tables, first_time
from jobs.testing import Harness
from support import projects


class Base(DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(sa.String(50), default="")


class Call(Base):
    __tablename__ = "call"
    id: Mapped[int] = mapped_column(primary_key=True)
    update: Mapped[int | None]


add_tables(Base.metadata)
on_postgres = pytest.mark.parametrize("url", ["postgresql"], indirect=True, scope="module")


@pytest.fixture(
    scope="module", params=["postgresql", "sqlite", pytest.param("mysql", marks=pytest.mark.slow)]
)
def url(request, tmp_path_factory):
    with projects.database(request.param, request, tmp_path_factory.mktemp("data")) as url:
        yield url


@pytest.fixture
def engine(url):
    engine = sa.create_engine(projects.sqlalchemy_url(url))
    Base.metadata.create_all(engine)
    jobs.configure(outbox=engine)
    yield engine
    runtime.reset()
    Base.metadata.drop_all(engine)
    engine.dispose()


@pytest.fixture
def stored(url):
    query = "SELECT body FROM jobs_outbox ORDER BY id"
    return lambda: [json.loads(body)["args"][0] for (body,) in projects.query(url, query)]


def send(value):
    jobs.send("note", args=[value])


@pytest.mark.parametrize("begin", [sa.Engine.begin, lambda engine: sessionmaker(engine).begin()])
def test_a_block_that_only_sends_decides_its_sends(engine, stored, begin):
    with pytest.raises(KeyError), begin(engine):
        send("gone")
        raise KeyError
    with begin(engine):
        send("kept")
        assert stored() == []
    assert stored() == ["kept"]


@pytest.mark.parametrize("end", ["commit", "rollback", "close"])
@pytest.mark.parametrize("kind", [Session, sa.Engine.connect])
def test_a_send_shares_the_fate_of_the_writes_before_it(engine, stored, kind, end):
    with kind(engine) as owner:
        owner.execute(sa.insert(Item))
        send("job")
        getattr(owner, end)()
    assert stored() == (["job"] if end == "commit" else [])


@pytest.mark.parametrize(
    ("change", "send_first"),
    [("add", False), ("add", True), ("edit", False), ("edit", True), ("delete", False)],
)
def test_changes_that_were_never_flushed_count_as_writes(engine, stored, change, send_first):
    with sessionmaker(engine).begin() as session:
        session.add(Item(id=1))
    with Session(engine) as session:
        item = session.get(Item, 1)
        if send_first:
            send("gone")
        if change == "add":
            session.add(Item())
        elif change == "edit":
            item.name = "new"
        else:
            session.delete(item)
        if not send_first:
            send("gone")
    assert stored() == []


def test_a_send_after_the_commit_is_not_lost_with_the_session(engine, stored):
    with Session(engine) as session:
        session.add(item := Item(id=7))
        session.commit()
        send(item.id)  # Reading the id begins a new transaction, which nobody commits.
    with engine.connect() as connection:
        connection.execute(sa.select(Item)).all()
        send("after a read")
    assert stored() == [7, "after a read"]


READS = {
    "a table named call": sa.select(Call.id),
    "a column named update": sa.select(Call.update),
    "for update": sa.select(Item).with_for_update(),
    "a string": sa.text("SELECT 'insert into items'"),
    "a comment": sa.text("/* delete */ SELECT 1 -- drop"),
}


@pytest.mark.parametrize("kind", [Session, sa.Engine.connect])
def test_no_read_is_taken_for_a_write(engine, stored, kind, caplog):
    with sessionmaker(engine).begin() as session:
        session.add(Item())
    setting = {
        "postgresql": "SET LOCAL lock_timeout = 9",
        "mysql": "SET @a = 1",
        "sqlite": "PRAGMA cache_size = 9",
    }
    reads = READS | {"a setting": sa.text(setting[engine.name])}
    for name, statement in reads.items():
        with kind(engine) as owner:
            owner.execute(statement).close()
            send(name)
            owner.execute(statement).close()
            send(name)
    assert stored() == [name for name in reads for _ in range(2)]
    assert not caplog.records


WRITES = {
    "postgresql": [
        "WITH made AS (INSERT INTO items (name) VALUES ('') RETURNING id) SELECT * FROM made",
        "SELECT add_item()",
        "DO $$ BEGIN PERFORM add_item(); END $$",
        "TRUNCATE items",
    ],
    "sqlite": ["REPLACE INTO items (name) VALUES ('')", "INSERT INTO items (name) VALUES ('') RETURNING id"],
    "mysql": ["REPLACE INTO items (name) VALUES ('')"],
}


@pytest.mark.parametrize(
    ("kind", "send_first"), [(Session, False), (Session, True), (sa.Engine.connect, False)]
)
def test_a_send_that_goes_with_uncommitted_writes_is_logged(engine, url, stored, kind, send_first, caplog):
    if engine.name == "postgresql":
        body = "INSERT INTO items (name) VALUES ('') RETURNING id"
        projects.query(url, f"CREATE OR REPLACE FUNCTION add_item() RETURNS int LANGUAGE sql AS $$ {body} $$")
    for sql in ["/* a read? */ INSERT INTO items (name) VALUES ('')", *WRITES[engine.name]]:
        with kind(engine) as owner:
            owner.execute(sa.select(Item)).all()
            message = jobs.send("note", args=[sql]) if send_first else None
            if (result := owner.execute(sa.text(sql))).returns_rows:
                result.all()
            message = message or jobs.send("note", args=[sql])
        assert stored() == []
        assert f"were not sent: {message.message_id}" in caplog.text


def test_a_failed_write_takes_the_send_with_it(engine, stored, caplog):
    with pytest.raises(sa.exc.IntegrityError), Session(engine) as session:
        session.execute(sa.select(Item)).all()
        message = jobs.send("note", args=["gone"])
        session.execute(sa.text("INSERT INTO items (name) VALUES (NULL)"))
    assert stored() == []
    assert message.message_id in caplog.text


@pytest.mark.parametrize("statement", [sa.select(Item), sa.insert(Item)], ids=["read", "write"])
@pytest.mark.parametrize("kind", [Session, sa.Engine.connect])
def test_under_autocommit_a_send_is_stored_once(engine, stored, kind, statement, caplog):
    with kind(engine.execution_options(isolation_level="AUTOCOMMIT")) as owner:
        owner.execute(statement).close()
        send("once")
    assert (stored(), caplog.records) == (["once"], [])


def test_a_session_that_is_bound_by_table_is_joined(engine, stored):
    with pytest.raises(KeyError), sessionmaker(binds={Item: engine}).begin():
        send("gone")
        raise KeyError
    assert stored() == []


def test_a_session_of_another_database_is_not_joined(engine, stored):
    with sessionmaker(engine).begin(), pytest.raises(KeyError):  # noqa: SIM117
        with sessionmaker(sa.create_engine("sqlite://")).begin() as other:
            other.execute(sa.text("CREATE TABLE things (id)"))
            send("kept")
            raise KeyError
    assert stored() == ["kept"]


@on_postgres
def test_another_thread_does_not_join_the_transaction(engine, stored):
    with pytest.raises(KeyError), sessionmaker(engine).begin(), ThreadPoolExecutor(1) as thread:
        thread.submit(send, "its own").result()
        raise KeyError
    assert stored() == ["its own"]


@on_postgres
def test_concurrent_async_sessions_each_keep_their_own_sends(engine, stored):
    @jobs.actor
    def note(value: int): ...

    async def request(sessions, number):
        async with sessions() as session:
            await session.execute(sa.insert(Item))
            await asyncio.gather(note.asend(number), note.asend(number + 100))
            await (session.rollback() if number % 2 else session.commit())

    async def main():
        sessions = async_sessionmaker(async_engine := create_async_engine(engine.url))
        jobs.configure(outbox=sessions)
        await asyncio.gather(*(request(sessions, number) for number in range(4)))
        with pytest.raises(jobs.ConfigError, match="asend"):
            note.send(9)
        await async_engine.dispose()

    asyncio.run(main())
    assert sorted(stored()) == [0, 2, 100, 102]


def test_the_test_kit_relays_what_is_committed(engine, stored):
    @jobs.actor
    def add(name: str):
        with sessionmaker(engine).begin() as session:
            if first_time(session):
                session.add(Item(name=name))

    with Harness() as harness, Session(engine) as session:
        with session.begin():
            add.send("a")
            assert harness.sent() == []
        assert len(harness.drain(twice=True, raise_errors=True).runs) == 2
        assert session.scalars(sa.select(Item.name)).all() == ["a"]
        jobs.configure(outbox=False)
        add.send("b")
        assert (stored(), len(harness.sent())) == ([], 2)


@pytest.mark.parametrize("value", [True, "sqlite://", sessionmaker()])
def test_the_setting_takes_only_an_engine(engine, stored, value):
    with pytest.raises(jobs.ConfigError, match="takes a SQLAlchemy engine"):
        jobs.configure(outbox=value)
    send("still on")
    assert stored() == ["still on"]
