"""A Redis Cluster, and a primary with a replica and Sentinels, on loopback."""

from contextlib import ExitStack, contextmanager, suppress

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from jobs.dev.process import HOST, free_port, is_listening
from jobs.dev.servers import Redis
from support.waiting import wait_until

QUICK = ["appendonly no", "repl-diskless-sync-delay 0"]


def ask(server, *command):
    """The server's reply, as it came."""
    connection = redis.Connection(
        HOST, server.port, decode_responses=True, protocol=2, socket_timeout=30, retry=Retry(NoBackoff(), 0)
    )
    try:
        connection.send_command(*command)
        return connection.read_response()
    finally:
        connection.disconnect()


def await_replica(primary, replica):
    """Until it has all that the primary has now."""
    wanted = ask(primary, "ROLE")[1]
    wait_until(lambda: (role := ask(replica, "ROLE"))[3:4] == ["connected"] and role[4] >= max(wanted, 1), 60)


def addresses(servers):
    return ",".join(f"{HOST}:{server.port}" for server in servers)


class Sentinel(Redis):
    def command(self):
        return [*super().command(), "--sentinel"]

    def is_ready(self):
        return is_listening(self.port)


class Group:
    def __init__(self, url, primary, replica, others):
        self.url, self.primary, self.replica, self.others = url, primary, replica, others


@contextmanager
def sentinels(directory):
    """The Sentinels have a password of their own."""
    with ExitStack() as stack:

        def start(server):
            stack.callback(server.kill)
            return server.start()

        primary = start(Redis(directory / "primary", config=QUICK))
        replica = start(Redis(directory / "replica", config=[*QUICK, f"replicaof {HOST} {primary.port}"]))
        wait_until(lambda: ask(replica, "ROLE")[3] == "connected")
        config = [
            f"sentinel monitor main {HOST} {primary.port} 2",
            "sentinel down-after-milliseconds main 3000",
            "sentinel failover-timeout main 5000",
            "requirepass watch",
        ]
        watchers = [start(Sentinel(directory / f"sentinel{n}", config=config)) for n in range(3)]

        def knows_all(watcher):
            with redis.Redis(HOST, watcher.port, password="watch", protocol=2) as client:
                state = client.sentinel_master("main")
            return state["num-slaves"] == 1 and state["num-other-sentinels"] == 2

        wait_until(lambda: all(map(knows_all, watchers)), 60, interval=0.2)
        url = f"redis+sentinel://{addresses(watchers)}/main/0?sentinel_password=watch"
        yield Group(url, primary, replica, watchers)


@contextmanager
def cluster(directory, namespace):
    """Three primaries. The namespace belongs to the last, which alone has a replica."""
    with ExitStack() as stack:
        nodes, buses = [], [free_port() for _ in range(4)]
        for bus in buses:
            config = [*QUICK, "cluster-enabled yes", f"cluster-port {bus}", "cluster-node-timeout 3000"]
            nodes.append(Redis(directory / str(bus), config=[*config, "repl-ping-replica-period 1"]))
            stack.callback(nodes[-1].kill)
            nodes[-1].start()
        first, second, primary, replica = nodes
        slot = key_slot(namespace.encode())
        for epoch, (node, slots) in enumerate(
            [(first, (0, slot - 1)), (second, (slot + 1, 16383)), (primary, (slot, slot))], start=1
        ):
            ask(node, "CLUSTER", "ADDSLOTSRANGE", *slots)
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for number, node in enumerate(nodes):
            for other, bus in zip(nodes[:number], buses, strict=False):
                ask(node, "CLUSTER", "MEET", HOST, other.port, bus)

        def follows():
            with suppress(redis.ResponseError):  # It has not heard of the primary yet.
                return ask(replica, "CLUSTER", "REPLICATE", ask(primary, "CLUSTER", "MYID"))

        def is_formed(node):
            return "cluster_state:ok" in ask(node, "CLUSTER", "INFO") and "slave" in ask(
                node, "CLUSTER", "NODES"
            )

        wait_until(follows, interval=0.1)
        wait_until(lambda: all(map(is_formed, nodes)), 60, interval=0.1)
        await_replica(primary, replica)
        yield Group(f"redis+cluster://{addresses(nodes)}", primary, replica, [first, second])
