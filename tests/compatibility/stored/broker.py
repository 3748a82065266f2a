"""Takes declarations and messages out of RabbitMQ, and puts them back, with plain pika."""

import json
from contextlib import contextmanager
from itertools import islice

import pika

from support.cleaning import management

_SET_BY_THE_BROKER = ("x-delivery-count", "x-acquired-count")


def topology(rabbitmq, namespace):
    """What is declared in a namespace, but for the queues that end with their connection."""

    def ours(kind, key, fields, keep=lambda part: True):
        parts = management(rabbitmq, f"{kind}/%2F")
        parts = [each for each in parts if each[key].startswith((f"{namespace}.", f"{namespace}:"))]
        found = [{field: each[field] for field in fields.split()} for each in parts if keep(each)]
        return sorted(found, key=lambda part: json.dumps(part, sort_keys=True))

    exchanges = ours("exchanges", "name", "name type durable auto_delete internal arguments")
    queues = ours(
        "queues", "name", "name durable auto_delete arguments", lambda queue: not queue["exclusive"]
    )
    lasting = {each["name"] for each in exchanges + queues}
    fields = "source destination destination_type routing_key arguments"
    bindings = ours("bindings", "source", fields, lambda binding: binding["destination"] in lasting)
    return {"exchanges": exchanges, "queues": queues, "bindings": bindings}


def declare(channel, topology):
    for each in topology["exchanges"]:
        terms = {name: each[name] for name in ("durable", "auto_delete", "internal", "arguments")}
        channel.exchange_declare(each["name"], each["type"], **terms)
    for each in topology["queues"]:
        terms = {name: each[name] for name in ("durable", "auto_delete", "arguments")}
        channel.queue_declare(each["name"], **terms)
    for each in topology["bindings"]:
        bind = channel.queue_bind if each["destination_type"] == "queue" else channel.exchange_bind
        bind(each["destination"], each["source"], each["routing_key"], each["arguments"])


@contextmanager
def catching(app, queues):
    """Take whatever enters these queues, before it can expire. Gives a function that returns the catch."""
    caught = {}

    def catch():
        channel.connection.process_data_events(0.01)
        return caught

    with app.channel() as channel:
        for queue in queues:

            def keep(_, *delivery, queue=queue):
                caught.setdefault(queue, []).append(_message(*delivery))

            channel.basic_consume(queue, keep, auto_ack=True)
        yield catch


def take(channel, queues):
    taken = {}
    for queue in queues:
        if count := channel.queue_declare(queue, passive=True).method.message_count:
            taken[queue] = _peek(channel, queue, count)
    return taken


def put(channel, messages):
    for queue, waiting in messages.items():
        for each in waiting:
            # A delay queue passes a message on by its routing key, so that must be the one it came with.
            route = (each["exchange"], each["key"]) if ":delay." in queue else ("", queue)
            properties = pika.BasicProperties(**each["properties"])
            channel.basic_publish(*route, each["body"].encode(), properties, mandatory=True)
        if count := sum(each["redelivered"] for each in waiting):
            _peek(channel, queue, count)


def _peek(channel, queue, count):
    """The first messages, which go back marked as redelivered. A partition allows no `basic_get`."""
    with channel.connection.channel() as own:
        own.basic_qos(prefetch_count=count)
        return [_message(*each) for each in islice(own.consume(queue, inactivity_timeout=30), count)]


def _message(method, properties, body):
    properties = {name: value for name, value in vars(properties).items() if value is not None}
    for name in _SET_BY_THE_BROKER:
        properties.get("headers", {}).pop(name, None)
    route = {"exchange": method.exchange, "key": method.routing_key, "redelivered": method.redelivered}
    return {"body": body.decode(), "properties": properties, **route}
