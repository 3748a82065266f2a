"""The checker of sagas passes a true ledger, and catches each way of doctoring it."""

import pytest

from benchmarks.workflows.checker import Line, Record, Recorded, check, repeats

SAGAS, GOOD, FAILING = 31, 1, 30  # The last fails at its step 3.


def execution(saga, name, time, token=None):
    kind, step = name.split()
    given = f"do {step}" if kind == "undo" else f"do {int(step) - 1}" if int(step) else None
    start = Line("start", time, saga, name, 1, token or name, given)
    return [start, start._replace(event="end", time=time + 0.1)]


class History:
    """Each execution begins at a whole second, has its name as its token, and is recorded half a second later."""

    def __init__(self):
        self.ledger, self.records = [], {}
        for saga in range(SAGAS):
            done = [f"do {step}" for step in range(5 if saga % 10 else saga // 10)]
            undone = [f"do {len(done)}", *(f"un{name}" for name in reversed(done))]
            steps = {}
            for time, name in enumerate(done if saga % 10 else done + undone):
                self.ledger += execution(saga, name, time)
                steps[name] = Recorded(time + 0.5, name if name in done else None)
            self.records[saga] = Record("done", done, steps) if saga % 10 else Record("failed", None, steps)

    def add(self, *what):
        self.ledger += execution(*what)

    def drop(self, saga, name, event=None):
        self.ledger = [
            line
            for line in self.ledger
            if (line.saga, line.name, line.event) != (saga, name, event or line.event)
        ]

    def change(self, saga, **fields):
        self.records[saga] = self.records[saga]._replace(**fields)

    def record(self, saga, name, *recorded):
        self.records[saga].steps[name] = Recorded(*recorded)

    def broken(self):
        found = check(SAGAS, sorted(self.ledger, key=lambda line: line.time), self.records)
        return {promise: sagas for promise, sagas in found.items() if sagas}


@pytest.fixture
def history():
    return History()


def test_a_true_history_passes(history):
    assert (history.broken(), repeats(history.ledger)) == ({}, 0)


def test_a_repeat_before_the_record_is_only_counted(history):
    history.add(GOOD, "do 2", 2.2, "another")
    assert (history.broken(), repeats(history.ledger)) == ({}, 1)


def test_a_start_after_the_record(history):
    history.add(GOOD, "do 2", 2.6)
    assert history.broken() == {"Started after its record": [GOOD]}


def test_a_start_after_the_successor_even_if_the_record_was_written_again(history):
    history.add(GOOD, "do 2", 3.2)
    history.record(GOOD, "do 2", 3.4, "do 2")
    assert history.broken() == {"Started after its successor": [GOOD]}


def test_a_run_that_is_stuck_or_missing(history):
    history.change(FAILING, state="compensating")
    del history.records[GOOD]
    assert history.broken()["Wrong state"] == [GOOD, FAILING]


def test_a_wrong_result(history):
    history.change(GOOD, result=["do 0"] * 5)
    assert history.broken() == {"Wrong result": [GOOD]}


def test_a_recorded_result_that_no_execution_gave(history):
    history.drop(GOOD, "do 4")
    history.add(GOOD, "do 4", 4, "another")
    assert history.broken() == {"Wrong result": [GOOD]}


def test_a_compensation_that_is_given_another_result(history):
    history.ledger.append(Line("start", 4.2, FAILING, "undo 2", 1, "token", "another"))
    assert history.broken() == {"Wrong result": [FAILING]}


@pytest.mark.parametrize("event", [None, "end"])
def test_a_compensation_that_never_ran_or_never_ended(history, event):
    history.drop(FAILING, "undo 1", event)
    assert history.broken() == {"Wrong steps or compensations": [FAILING]}


def test_compensations_out_of_order(history):
    history.drop(FAILING, "undo 0")
    history.add(FAILING, "undo 0", 4.7)
    assert history.broken() == {"Wrong steps or compensations": [FAILING]}


@pytest.mark.parametrize(("saga", "name"), [(GOOD, "undo 4"), (FAILING, "undo 3")])
def test_a_compensation_of_a_saga_that_succeeded_or_of_a_step_that_failed(history, saga, name):
    history.add(saga, name, 9)
    assert history.broken() == {"Wrong steps or compensations": [saga]}
