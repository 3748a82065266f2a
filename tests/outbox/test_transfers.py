"""Money moves exactly once through the outbox and the inbox, whatever is killed."""

import http.client
import itertools
import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import wait_until
from support.projects import backlog, query
from support.web import Site

TRANSFERS = 10_000
KILLS = 9


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_10000_transfers_are_applied_exactly_once_through_kills(app, postgres_url):
    site = Site(app, "django_shop", postgres_url, outbox=True)
    app.env["CONN_MAX_AGE"] = 600
    starters = {
        "web": lambda: site.serve("--threads", "4"),
        "relay": lambda: site.jobs("relay"),
        "worker": lambda: site.jobs("worker", "--processes", "1", "--threads", "4"),
    }
    running = {name: start() for name, start in starters.items()}
    statuses, numbers, over = {}, iter(range(TRANSFERS)), threading.Event()

    def post(number):
        """Each has a wallet of its own to arrive in, and one in ten is declined."""
        cents = 200_000 if number % 10 == 0 else number
        body = json.dumps({"source": f"from{number % 50}", "target": f"to{number}", "cents": cents})
        connection = http.client.HTTPConnection(site.address, timeout=120)
        try:
            connection.request("POST", "/transfers", body)
            statuses[number] = connection.getresponse().status
        except ConnectionRefusedError:
            return over.is_set()
        except (OSError, http.client.HTTPException):
            statuses[number] = "in doubt"
        finally:
            connection.close()
        return True

    def client():
        for number in numbers:
            wait_until(lambda number=number: over.is_set() or post(number), 120, interval=0.1)

    def applied():
        return query(postgres_url, "SELECT count(*) FROM jobs_inbox")[0][0]

    with ThreadPoolExecutor(4) as pool:
        clients, chance = [pool.submit(client) for _ in range(4)], random.Random(5)
        try:
            moments = sorted(chance.sample(range(200, TRANSFERS * 7 // 10), KILLS))
            for name, moment in zip(itertools.cycle(starters), moments):
                # Money is moving again, so all three are at work when the next one is killed.
                wait_until(lambda moment=moment: len(statuses) >= moment, 300)
                least = applied() + 20
                wait_until(lambda least=least: applied() >= least, 300, interval=0.1)
                running[name].kill()
                running[name] = starters[name]()
            for each in clients:
                each.result()
        finally:
            over.set()

    committed = query(postgres_url, "SELECT source, target, cents FROM shop_transfer")
    wait_until(lambda: backlog(postgres_url) == 0 and applied() >= len(committed), 600, interval=0.5)
    wait_until(lambda: app.depth("wallets") == 0)
    assert running["worker"].stop() == 0
    expected = Counter()
    for source, target, cents in committed:
        expected.update({source: -cents, target: cents})
    assert dict(query(postgres_url, "SELECT owner, cents FROM shop_wallet")) == dict(expected)
    assert len(statuses) == TRANSFERS
    for number, status in statuses.items():
        assert status in (402 if number % 10 == 0 else 202, "in doubt")
        assert status == "in doubt" or (f"to{number}" in expected) == (status == 202)
    assert Counter(statuses.values())["in doubt"] < 100
