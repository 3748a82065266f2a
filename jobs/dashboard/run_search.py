"""The list of workflow runs, and a run's page."""

from __future__ import annotations

from jobs.app.runtime import get_broker
from jobs.core.runs import MOST_STEPS
from jobs.core.text import shorten
from jobs.dashboard.records import Row, json_text, plain, version_of
from jobs.inspection import runs
from jobs.inspection.runs import RunDetails, RunRecord, StepRecord

FILTERS = ("workflow", "state", "q")
_FAILED = ("compensation_failed", "failed")
_MOST = 100
_PAGE = 100
_PREVIEW = 200


def find(workflow: str, state: str, text: str) -> Row:
    """`troubled` counts the runs that need a person, whichever state was asked for. A count stops past `most`."""

    def search(state: str) -> list[RunRecord]:
        return runs.search(
            workflow=workflow.strip() or None, state=state or None, text=text.strip(), limit=_MOST + 1
        )

    found = search(state)
    return {
        "runs": [plain(run) | {"error": run.error and shorten(run.error, _PREVIEW)} for run in found[:_MOST]],
        "more": len(found) > _MOST,
        "troubled": {each: len(found if each == state else search(each)) for each in ("stopped", *_FAILED)},
        "most": _MOST,
    }


def one(id: str, page: int) -> Row:
    """A page past the end gives the last one."""
    page = min(max(page, 1), MOST_STEPS)
    if (found := runs.show(id, (page - 1) * _PAGE + 1, _PAGE)) is None:
        return {"run": None}
    if page > (pages := max(-(-found.step_count // _PAGE), 1)):
        return one(id, pages)
    return plain(found) | {
        "run": plain(found.run) | {"version": version(found)},
        "arguments": json_text(found.arguments),
        "result": json_text(found.result),
        "steps": list(map(_step, found.steps)),
        "last_failed": _last_failed(found.run.id) if found.run.state in _FAILED else None,
        "page": page,
        "pages": pages,
        "page_size": _PAGE,
    }


def version(found: RunDetails) -> str:
    """A step's end is no change. Another wait, another failure, or the arrival of the awaited signal is one."""
    run = found.run
    since = run.updated_at if run.state in ("waiting", *_FAILED) else None
    return version_of([run.started_at, run.state, since, run.waits_for in found.signals])


def _step(step: StepRecord) -> Row:
    texts = {"arguments": json_text(step.arguments), "result": json_text(step.result)}
    return plain(step) | texts | {"failures": list(map(plain, step.failures))}


def _last_failed(id: str) -> int | None:
    """The position of a step that may be on any of 200 pages."""
    database = get_broker().database
    from jobs.database import runs, steps

    if (run := runs.find(database, id)) is None:
        return None
    failed = steps.having("failed", kind="undo" if run.state == "compensation_failed" else None)
    with database.transaction(write=False) as connection:
        return next((step.position for step in steps.read(connection, run, failed, 1)), None)
