"""Takes keys out of Redis, and puts them back, with a plain client."""

import redis


def connect(app):
    """As Latin-1, each byte is one character, so bitmaps pass through JSON unharmed."""
    return redis.Redis.from_url(app.redis_url, decode_responses=True, encoding="latin-1")


def take(client, pattern):
    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "list": lambda key: client.lrange(key, 0, -1),
        "set": lambda key: sorted(client.smembers(key)),
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        "stream": lambda key: dict(client.xrange(key)),
    }
    taken = {}
    for key in sorted(client.keys(pattern)):
        kind = client.type(key)
        # A key may expire while it is read.
        if kind != "none" and (value := readers[kind](key)) and (left := client.pttl(key)) != -2:
            taken[key] = {"type": kind, "expires_in_ms": None if left == -1 else left, "value": value}
    return taken


def put(client, keys):
    writers = {
        "string": client.set,
        "hash": lambda key, value: client.hset(key, mapping=value),
        "list": lambda key, value: client.rpush(key, *value),
        "set": lambda key, value: client.sadd(key, *value),
        "zset": client.zadd,
        "stream": lambda key, value: [client.xadd(key, fields, id) for id, fields in value.items()],
    }
    for key, stored in keys.items():
        writers[stored["type"]](key, stored["value"])
        if stored["expires_in_ms"] is not None:
            client.pexpire(key, stored["expires_in_ms"])
