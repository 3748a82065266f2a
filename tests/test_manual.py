"""The README and the docs lead somewhere, name everything, and their core examples run."""

import itertools
import re
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

import jobs
from jobs.cli import COMMANDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)


def links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_every_link_leads_somewhere():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_the_reference_has_every_public_name_and_command():
    text = (ROOT / "docs/reference.md").read_text() + (ROOT / "docs/guarantees.md").read_text()
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert {*jobs.__all__, *COMMANDS} - named == set()


@pytest.mark.slow
def test_the_readmes_job_runs(app):
    app.write(examples("README.md")[0])
    worker = app.worker()
    app.run(re.search(r'python -c "(.+?)"', (ROOT / "README.md").read_text())[1])
    worker.wait_for_log("Hello, Ada")


@pytest.mark.parametrize("page", ["reference.md", "ordering.md", "guards/time-limits.md"])
def test_an_example_declares_its_actor(app, page):
    app.write(examples(f"docs/{page}")[0])
    assert [type(each) for each in vars(app.load()).values()].count(jobs.Actor) == 1


def test_the_versions_page_has_what_ci_runs():
    page = (ROOT / "docs/versions.md").read_text()
    rows = {name: cells for name, *cells in re.findall(r"^\| ([a-z][\w-]*) \| (.+) \| (.+) \|$", page, re.M)}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = [*project["dependencies"], *itertools.chain(*project["optional-dependencies"].values())]
    for name, lowest in (re.match(r"([\w-]+)[^>]*>=([\d.]+)", each).groups() for each in declared):
        assert Version(rows[name][0]) == Version(lowest), name
    for name, cells in rows.items():
        pins = [(ROOT / f"requirements-{kind}.txt").read_text() for kind in ("oldest", "dev")]
        assert cells == [", ".join(re.findall(rf"^{name}==([\w.]+)", each, re.M)) for each in pins], name
    sources = ["Makefile", "jobs/dev/servers.py", "tests/support/postgres.py", "tests/support/mysql.py"]
    text = "".join((ROOT / each).read_text() for each in sources)
    servers = re.findall(r'(?:RABBITMQ_VERSION ?= ?"?|(?:server|postgresql|python)=)(\d[\d.]*)', text)
    assert len(servers) >= 9 and [each for each in servers if not re.search(rf"\| {each}[ ,]", page)] == []
