"""Empties a namespace for the next test, but keeps its delay queues, which are costly to declare."""

import base64
import json
import time
import urllib.request

import pika
import redis

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def management(rabbitmq, path, put=None, *, delete=False):
    """Use the management API, which answers in milliseconds where rabbitmqctl takes a second."""
    login = base64.b64encode(b"guest:guest").decode()
    request = urllib.request.Request(
        f"{rabbitmq.management_url}/api/{path}",
        headers={"Authorization": f"Basic {login}", "Content-Type": "application/json"},
        data=put and json.dumps(put).encode(),
        method="DELETE" if delete else "PUT" if put else "GET",
    )
    with _DIRECT.open(request, timeout=120) as response:
        return None if put or delete else json.load(response)


def clean_broker(rabbitmq, namespace):
    ours = (f"{namespace}.", f"{namespace}:")
    delays, parked = f"{namespace}:delay.", f"{namespace}:parked"
    # An exclusive queue cannot be deleted from outside, and goes with its connection.
    queues = [queue["name"] for queue in management(rabbitmq, "queues/%2F") if not queue["exclusive"]]
    exchanges = [exchange["name"] for exchange in management(rabbitmq, "exchanges/%2F")]

    def disposable(names):
        return [name for name in names if name.startswith(ours) and not name.startswith((delays, parked))]

    with pika.BlockingConnection(pika.URLParameters(rabbitmq.url)) as connection:
        channel = connection.channel()
        # Messages move down the delay queues, so purging downwards catches those that move meanwhile.
        # A purge spares those that have expired and are not yet forwarded, so it is repeated until it finds none.
        levels = [name for level in reversed(range(28)) if (name := f"{delays}{level}") in queues]
        while sum(channel.queue_purge(name).method.message_count for name in levels):
            time.sleep(0.2)
        for name in disposable(queues):
            channel.queue_delete(name)
        for name in disposable(exchanges):
            channel.exchange_delete(name)
        if parked in queues:
            channel.queue_purge(parked)


def clean_redis(url, namespace):
    with redis.Redis.from_url(url) as client:
        if keys := client.keys(f"{namespace}:*"):
            client.delete(*keys)
