"""An argument arrives as it went, or is refused with advice that works."""

import dataclasses
import importlib
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime
from typing import Annotated, Literal
from uuid import UUID, uuid4

import dramatiq
import pytest
from django.utils.functional import lazystr
from pydantic import BaseModel, ConfigDict, Field

import jobs


class Patch(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str | None = None
    email: str | None = None
    age: int | None = None
    id: UUID = Field(default_factory=uuid4)


class Patches(BaseModel):
    kind: Literal["many"] = "many"
    each: dict[str, list[Patch]] = {}


class Written(BaseModel):
    user_id: int = Field(0, serialization_alias="userId")


class Read(BaseModel):
    user_id: int = Field(validation_alias="userId")


class Aliased(BaseModel):
    user_id: int = Field(alias="userId")


class Cat(BaseModel):
    name: str


class Dog(BaseModel):
    name: str


class Fish(BaseModel):
    name: str
    fins: int


@dataclasses.dataclass
class Square:
    side: int


@dataclasses.dataclass
class Circle:
    radius: int


@dataclasses.dataclass
class Route:
    stops: Sequence[int]


def echo(annotation, **options):
    def task(value: annotation):
        return value

    return jobs.actor(task, **options)


ID = uuid4()


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Written, Written(user_id=7)),
        (Read, Read(userId=7)),
        (Aliased, Aliased(userId=7)),
        (list[Written], [Written(user_id=7)]),
        (Cat | Dog, Cat(name="Tom")),
        (Cat | Dog, Dog(name="Rex")),
        (Annotated[Dog | Cat, "a pet"], Dog(name="Rex")),
        (Cat | Dog | None, None),
        (Cat | int, 3),
        (list[Cat | Fish], [Fish(name="Nemo", fins=3), Cat(name="Tom")]),
        (dict[str, Square | Circle], {"a": Circle(1), "b": Square(2)}),
        (UUID | str, ID),
        (UUID | str, "text"),
        (UUID | str, str(ID)),
        (list[str | UUID], [ID, "text"]),
        (date | datetime, date(2026, 1, 2)),
        (date | datetime, datetime(2026, 1, 2, tzinfo=UTC)),
        (Sequence[int], (1, 2)),
        (Sequence[int], [1, 2]),
        (Sequence[UUID] | None, (ID,)),
        (Iterable[UUID], {ID}),
    ],
    ids=lambda each: repr(each).replace(str(ID), "ID"),
)
def test_a_value_arrives_equal_and_of_its_type(harness, annotation, value):
    task = echo(annotation)
    task.send(value)
    task.send(value=value)
    assert [(type(run.result), run.result) for run in harness.drain().runs] == [(type(value), value)] * 2


def test_a_lazy_translation_arrives_as_text(harness):
    echo(str).send(lazystr("Hallo"))
    echo(dict[str, str], actor_name="nested").send({"title": lazystr("Hallo")})
    assert [run.result for run in harness.drain().runs] == ["Hallo", {"title": "Hallo"}]


def test_what_cannot_arrive_equal_is_refused_with_advice_that_works(harness):
    with pytest.raises(jobs.InvalidJob, match=r"arrive as Route\(stops=\[1\]\). Pass it as it would arrive"):
        (task := echo(Route)).send(Route((1,)))
    task.send(Route([1]))
    with pytest.raises(jobs.InvalidJob, match="types that differ in JSON"):
        echo(list[Cat | Dog], actor_name="pets").send([Dog(name="Rex")])
    with pytest.raises(jobs.InvalidJob, match="Expected Cat or Dog"):
        echo(Cat | Dog, actor_name="pet").send(3)
    assert [run.result for run in harness.drain().runs] == [Route([1])]


def test_unset_fields_stay_unset_on_every_attempt(harness):
    seen = []

    @jobs.actor(max_retries=2)
    def update(patch: Patch, *, more: Patches):
        seen.append((patch.id, patch.model_dump(exclude_unset=True), more.model_dump(exclude_unset=True)))
        raise KeyError

    patch = Patch(name="Ada")
    update.send(patch, more=Patches(each={"a": [Patch(email=None), Patch()]}))
    harness.run_all()
    assert seen == [(patch.id, {"name": "Ada"}, {"each": {"a": [{"email": None}, {}]}})] * 3


def test_unset_fields_stay_unset_in_events_pipelines_and_batches(harness):
    seen = []

    @jobs.actor
    def step(patch: Patch):
        seen.append(patch)

    @jobs.aggregator
    def batch(patches: list[Patch]):
        seen.extend(patches)

    @jobs.subscriber("users", group="all")
    def heard(event: jobs.Event[Patch]):
        seen.append(event.body)

    (jobs.actor(lambda: Patch(age=3), actor_name="make").message() | step.message()).run()
    batch.send(Patch(age=3))
    jobs.publish("users", Patch(age=3))
    harness.run_all()
    assert [each.model_fields_set for each in seen] == [{"age"}] * 3


class Team(BaseModel):
    lead: Written | None = Field(None, serialization_alias="teamLead")
    members: dict[str, list[Written]] = {}
    guest: Cat | Written | None = None
    parent: "Team | None" = None


def test_a_field_that_is_written_under_an_alias_arrives_in_events_pipelines_and_results(harness):
    one = Written(user_id=7)
    team = Team(lead=one, members={"a": [one]}, guest=one, parent=Team(lead=one, guest=Cat(name="Tom")))

    @jobs.actor
    def make() -> Team:
        return team

    @jobs.subscriber("teams", group="all", where_body={"teamLead": {"userId": [7]}})
    def heard(event: jobs.Event[Team]):
        return event.body

    (make.message() | (task := echo(Team)).message()).run()
    jobs.publish("teams", team)
    task.send(team)
    assert [run.result for run in harness.drain().runs] == [team] * 4
    assert jobs.gather([make.message()], timeout="1s") == [team]


def test_a_field_that_was_edited_after_the_send_is_set(harness):
    task = echo(Patch)
    message = task.message(Patch(name="Ada"))
    task.broker.enqueue(message.copy(args=(message.args[0] | {"age": 36},)))
    assert harness.drain().runs[0].result.model_fields_set == {"name", "age"}


class Tagged(Patch):
    tags: list[str] = Field(default_factory=list)


def test_an_edited_replay_sets_what_was_edited_and_no_more(harness):
    seen = []

    @jobs.actor(max_retries=0)
    def update(patches: list[Tagged]):
        seen.append([each.model_dump(exclude_unset=True) for each in patches])
        raise KeyError

    update.send([Tagged(name="Ada"), Tagged(name="Bad")])
    harness.run_all()
    for edit in (lambda patches: [patches[0] | {"tags": ["new"]}, patches[1]], lambda patches: patches[:1]):
        jobs.dead.replay(all=True, map_arguments=lambda letter, edit=edit: ([edit(letter.args[0])], {}))
        harness.run_all()
    edited = {"name": "Ada", "tags": ["new"]}
    assert seen[1:] == [[edited, {"name": "Bad"}], [edited]]


LATE_NAMES = """
import dataclasses, jobs
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from decimal import Decimal

seen = []

@jobs.actor(idempotency_key="{price}")
def charge(price: Decimal, order: Later | None = None) -> Later:
    seen.append(order)
    return order

@jobs.actor(cron="@daily")
def tick(price: Decimal = None): ...

@jobs.actor
def finish(report: jobs.FanOutReport, price: Decimal = None):
    seen.append(report.total)

@jobs.aggregator(unique="{item}")
def batch(orders: list[Later]):
    seen.extend(orders)

@jobs.aggregator
def prices(prices: list[Decimal]): ...

@jobs.subscriber("orders", broadcast=True, idempotency_key="{event.id}")
def heard(event: jobs.Event[Later]):
    seen.append(event.body)

@jobs.subscriber("prices", group="all")
def priced(event: jobs.Event[Decimal]): ...

@jobs.actor
def bill(line: Line): ...

@dataclasses.dataclass
class Later:
    id: int

@dataclasses.dataclass
class Line:
    price: Decimal
"""


@pytest.fixture(params=["text", "lazy"] if sys.version_info >= (3, 14) else ["text"])
def late(request, harness, tmp_path, monkeypatch):
    """From Python 3.14 on, annotations need no quotes or future import to name what comes later."""
    future = "from __future__ import annotations" if request.param == "text" else ""
    (tmp_path / "late_names.py").write_text(future + textwrap.dedent(LATE_NAMES))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("late_names")
    del sys.modules["late_names"]


def test_a_class_that_is_defined_further_down_is_restored(harness, late):
    order = late.Later(7)
    assert jobs.gather([late.charge.message("1", order)], timeout="1s") == [order]
    late.batch.send(order)
    jobs.publish("orders", order)
    harness.run_all(raise_errors=True)
    jobs.fan_out([], then=late.finish)
    harness.run_all(raise_errors=True)
    assert late.seen == [order, order, order, 0]


def test_a_type_that_only_type_checkers_import_is_named_with_its_import(harness, late, caplog):
    from decimal import Decimal

    advice = "Decimal is imported only under TYPE_CHECKING. Move `from decimal import Decimal`"
    for actor, value in [(late.charge, Decimal(1)), (late.prices, Decimal(1)), (late.bill, late.Line(1))]:
        with pytest.raises(jobs.InvalidJob, match=advice):
            actor.send(value)
    for _ in range(2):
        jobs.publish("prices", Decimal(1))
    assert harness.drain().succeeded == 2
    assert caplog.text.count(advice) == 1


def test_a_float_timestamp_runs_and_survives_a_retry(harness):
    task = jobs.actor(lambda: 1 / (jobs.current().attempt - 1), actor_name="task")
    task.broker.enqueue(task.message().copy(message_timestamp=harness.now.timestamp() * 1000 + 0.5))
    assert [run.outcome for run in harness.run_all().runs] == ["retried", "succeeded"]


@pytest.mark.parametrize(
    "fields",
    [
        {"message_timestamp": -1},
        {"message_timestamp": "now"},
        {"message_timestamp": True},
        {"message_timestamp": 2**60},
        {"message_id": 7},
        {"kwargs": None},
        {"kwargs": []},
        {"options": {"retries": 1.5}},
        {"options": {"argument_hints": 1}},
        {"queue_name": "group:all"},
    ],
    ids=str,
)
def test_what_a_worker_would_find_malformed_is_refused_at_the_send(harness, fields):
    task = echo(int)
    with pytest.raises(jobs.InvalidJob):
        task.broker.enqueue(dramatiq.Message(**task.message(1).asdict() | fields))
    assert harness.sent() == []


def chain(task, steps):
    return dramatiq.pipeline([task.message(0), *(task.message() for _ in range(steps - 1))])


def test_a_pipeline_has_200_steps(harness):
    task = jobs.actor(lambda count: count + 1, actor_name="task")
    chain(task, 200).run()
    assert harness.run_all().runs[-1].result == 200
    with pytest.raises(jobs.InvalidJob, match="201 steps, and the limit is 200"):
        chain(task, 201).run()


def test_a_delay_has_366_days(harness):
    task = echo(int)
    task.with_options(delay="366d").send(1)
    assert harness.run_all().succeeded == 1
    with pytest.raises(jobs.InvalidJob, match="1s past the limit of 366 days"):
        task.with_options(delay="366d 1s").send(1)


def test_an_argument_has_64_levels(harness):
    task, value = echo(object), 1
    for _ in range(64):
        value = [value]
    task.send(value)
    assert harness.drain().runs[0].result == value
    with pytest.raises(jobs.InvalidJob, match="limit of 64 levels"):
        task.send([value])


@pytest.mark.parametrize(
    ("policy", "limit"),
    [
        (lambda count: {"a": list(range(count))}, 5000),
        (lambda count: {"a": [1], "b": [{"prefix": f"{n}"} for n in range(count - 1)]}, 5000),
        (lambda count: {f"{n}": [1] for n in range(count)}, 100),
        (lambda count: {"a": ["x" * (count - 1)]}, 262_144),
        (lambda count: eval("{'a':" * count + "[1]" + "}" * count), 16),
    ],
)
def test_a_filter_has_its_stated_limits(harness, policy, limit):
    with pytest.raises(jobs.ConfigError, match=f"limit of .*{limit:,}"):
        jobs.subscriber("things", group="all", where_body=policy(limit + 1))(lambda event: None)
    made = jobs.subscriber("things", group="all", where_body=policy(limit))(lambda event: None)
    assert made.queue_name == "group:all"
