import threading
from concurrent.futures import ThreadPoolExecutor

from jobs.core.grouping import Grouped
from support import wait_until


def test_each_of_many_callers_gets_its_own_answer():
    grouped = Grouped(lambda items: [-item for item in items])
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(grouped, range(500))) == [-item for item in range(500)]


def test_a_caller_with_an_answer_does_not_wait_for_the_next_write():
    permits, writes, answered = threading.Semaphore(0), [], []

    def write(items):
        writes.append(items)
        permits.acquire()
        return items

    def call_twice(item):
        answered.append(grouped(item))
        grouped(item)

    grouped = Grouped(write)
    with ThreadPoolExecutor(9) as pool:
        try:
            pool.submit(grouped, "first")
            wait_until(lambda: writes)
            pool.map(call_twice, range(8))
            [line] = grouped._lines.values()
            wait_until(lambda: len(line.waiting) == 9)
            permits.release(2)
            wait_until(lambda: len(answered) == 8)
        finally:
            permits.release(20)
    assert sorted(writes[1]) == list(range(8))
