"""Sensitive arguments, encryption and custom encoders, in the test kit."""

import base64
import io
import json
import zlib

import dramatiq
import pydantic
import pytest
from cryptography.fernet import Fernet

import jobs
from jobs.app import runtime
from jobs.testing import Harness

CARD = "4111-1111-1111-1111"
OLD, NEW = Fernet.generate_key().decode(), base64.b64encode(b"\xfb" * 32).decode()


@pytest.fixture
def kit():
    runtime.reset()
    with Harness() as harness:
        yield harness
    runtime.reset()
    dramatiq.set_encoder(dramatiq.JSONEncoder())


def bodies():
    return [outgoing.body for _, outgoing in runtime.get_broker().backend.sent]


def exported():
    jobs.dead.export(file := io.StringIO())
    return file.getvalue()


class Payment(pydantic.BaseModel):
    number: int


def test_a_failure_shows_no_sensitive_value(kit, caplog):
    told = []

    @jobs.actor
    def mourn(dead: jobs.DeadJob):
        told.append(dead)

    @jobs.actor(max_retries=0)
    def failed(message, error):
        raise ValueError(message, error)

    @jobs.actor(
        sensitive=["card", "user.email"], max_retries=1, track=True, store_results=True,
        on_dead="mourn", on_failure="failed",
    )  # fmt: skip
    def charge(order, card, user):
        raise ValueError(f"{'x' * 280}{card} of {user.pop('email')!r}")

    job = charge.send(7, CARD, user={"email": "ada\n@example.com", "name": "Ada"})
    kit.run_all()
    letter = jobs.dead.get(job.message_id)
    assert (letter.args, letter.kwargs) == ([7, "[hidden]"], {"user": {"email": "[hidden]", "name": "Ada"}})
    assert letter.error.endswith("x[hidden] of '[hidden]'")
    assert told[0].args == letter.args
    assert len(jobs.dead.search(actor="failed")) == 2
    with pytest.raises(dramatiq.results.ResultFailure, match="ValueError.*hidden") as stored:
        job.get_result()
    assert "Traceback" in caplog.text
    for text in (caplog.text, exported(), repr(told), str(stored.value), repr(jobs.lookup(job.message_id))):
        assert "4111-11" not in text and "example.com" not in text


def test_a_validation_error_quotes_nothing(kit, caplog):
    @jobs.actor(sensitive=["payment"])
    def charge(payment: Payment): ...

    with pytest.raises(jobs.InvalidJob, match="'payment' does not fit Payment") as refused:
        charge.send({"number": CARD * 9})
    runtime.get_broker().enqueue(dramatiq.Message("default", "charge", ({"number": CARD * 9},), {}, {}))
    kit.drain()
    assert jobs.dead.search()[0].reason == "schema"
    assert "4111-11" not in f"{refused.value} {caplog.text} {exported()}"


@pytest.mark.parametrize("keys", ["", OLD], ids=["plain", "encrypted"])
def test_replays_keep_the_real_value(kit, keys):
    jobs.configure(encryption_keys=keys)
    seen = []

    @jobs.actor(sensitive=["card"], max_retries=0)
    def charge(order, card):
        seen.append((order, card))
        raise ValueError

    @jobs.subscriber("paid", group="billing", sensitive=["event.body.card"], max_retries=0)
    def bill(event):
        seen.append((event.body["order"], event.body["card"]))
        raise ValueError

    job = charge.send(1, CARD).message_id
    edits = {job: lambda order: [order, "[hidden]"]}
    edits[jobs.publish("paid", {"order": 1, "card": CARD}).id] = lambda order: [
        {"order": order, "card": "[hidden]"}
    ]
    kit.drain()
    for id, edit in edits.items():
        for args in (None, edit(2), edit(3)):
            assert jobs.dead.replay(id, args=args).count == 1
            kit.drain()
        letter = jobs.dead.get(id)
        assert [each.args for each in (*letter.earlier, letter)] == [edit(1), edit(2), edit(3)]
    assert seen == [(order, CARD) for order in (1, 1, 1, 2, 3, 1, 2, 3)]
    assert CARD not in exported()
    assert any(CARD.encode() in body for body in bodies()) == (not keys)
    with pytest.raises(jobs.InvalidJob, match="only in the place"):
        jobs.dead.replay(job, args=["[hidden]", 1])


def test_a_later_step_of_a_pipeline_is_hidden_too(kit):
    @jobs.actor(max_retries=0)
    def first():
        raise ValueError

    @jobs.actor(sensitive=["card"])
    def second(card, result): ...

    (first.message() | second.message(CARD)).run()
    kit.drain()
    assert jobs.dead.search()[0].options["pipe_target"]["args"] == ["[hidden]"]
    # As Dramatiq's groups and dramatiq-workflow carry what is to follow.
    first.send_with_options(to_follow=[{"steps": [second.message(CARD).asdict()]}])
    kit.drain()
    assert len(jobs.dead.search()) == 2 and CARD not in exported()


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"sensitive": "card"}, "takes a list"),
        ({"sensitive": ["crad"]}, "Did you mean 'card'"),
        ({"sensitive": ["card"], "idempotency_key": "{card}"}, "is sensitive"),
        ({"sensitive": ["card"], "order_by": "{card.number}"}, "is sensitive"),
        ({"sensitive": ["card.number"], "unique": "{card}"}, "is sensitive"),
    ],
)
def test_a_declaration_that_would_show_it_is_refused(kit, options, error):
    with pytest.raises(jobs.ConfigError, match=error):
        jobs.actor(lambda order, card: None, actor_name="charge", **options)


def test_a_key_function_is_hashed_only_if_it_shows_a_value(kit):
    @jobs.actor(sensitive=["card"], idempotency_key=lambda order, card: order or f"card {card}")
    def charge(order, card): ...

    plain, hashed, again = (charge.send(order, CARD).options["idempotency_key"] for order in (7, 0, 0))
    assert plain == "7" and hashed == again and CARD not in hashed


@pytest.mark.filterwarnings("error::FutureWarning")  # One key is in standard Base64.
def test_keys_rotate_and_a_missing_one_loses_nothing(kit):
    seen = []

    @jobs.actor
    def note(text):
        seen.append(text)

    @jobs.subscriber("noted", group="notes")
    def hear(event):
        seen.append(event.body)

    note.send("plain")
    jobs.configure(encryption_keys=OLD)
    note.send("old")
    jobs.publish("noted", "old event")
    jobs.configure(encryption_keys=NEW)
    note.send("new")
    kit.drain()
    assert seen == ["plain", "new"]
    assert ["not in encryption_keys" in letter.error for letter in jobs.dead.search()] == [True, True]
    jobs.configure(encryption_keys=f"{NEW}, {OLD}")
    assert jobs.dead.replay(reason="malformed").count == 2
    kit.drain()
    assert sorted(seen) == ["new", "old", "old event", "plain"]


def test_a_process_can_read_a_key_before_it_encrypts(kit):
    """So workers that still lack the key can take its sends and its retries."""
    seen = []

    @jobs.actor(min_backoff="1m", max_backoff="1m")
    def note(text):
        if text == "retried" and jobs.current().attempt == 1:
            raise ValueError
        seen.append(text)

    jobs.configure(encryption_keys=NEW)
    note.send("encrypted")
    jobs.configure(encryption_keys=f"plain,{NEW}")
    note.send("retried")
    kit.drain()
    jobs.configure(encryption_keys="")
    kit.run_all()
    assert seen == ["encrypted", "retried"]


@pytest.mark.parametrize(
    "keys", ["hunter2", f"{NEW},hunter2", f"{NEW},", [NEW, None], "plain", f"{NEW},plain"], ids=range(6)
)
def test_a_bad_key_is_refused_and_not_quoted(kit, keys):
    with pytest.raises(jobs.ConfigError, match="openssl rand") as refused:
        jobs.configure(encryption_keys=keys)
    assert "hunter2" not in str(refused.value) and NEW not in str(refused.value)


class Compressing(dramatiq.JSONEncoder):
    def encode(self, data):
        return zlib.compress(super().encode(data))

    def decode(self, data):
        return super().decode(zlib.decompress(data))


class OfArguments(dramatiq.JSONEncoder):
    def encode(self, data):
        return super().encode(data | {"args": json.dumps(data["args"]).encode().hex()})

    def decode(self, data):
        return (read := super().decode(data)) | {"args": json.loads(bytes.fromhex(read["args"]))}


@pytest.mark.parametrize("encoder", [Compressing, OfArguments])
def test_events_and_results_pass_through_a_custom_encoder(kit, encoder):
    seen = []

    @jobs.actor(track=True)
    def echo(text):
        return text

    @jobs.subscriber("noted", group="notes")
    def hear(event):
        seen.append(event.body)

    before = echo.send("before").message_id
    kit.drain()
    jobs.publish("noted", "before")
    dramatiq.set_encoder(encoder())
    jobs.publish("noted", CARD)
    after = echo.send(CARD).message_id
    kit.drain()
    assert seen == [jobs.lookup(before).result, jobs.lookup(after).result] == ["before", CARD]
    store = runtime.get_broker().store
    assert CARD not in repr([bodies(), store.client.hgetall(store.key("track", after))])


def test_an_encoder_that_writes_plain_json_leaves_events_as_they_were(kit):
    dramatiq.set_encoder(type("Own", (dramatiq.JSONEncoder,), {})())
    jobs.publish("noted", 7)
    assert json.loads(bodies()[0])["body"] == 7
