"""The examples in the docs, run as they are printed."""

import re
import shutil
import sys

import pytest

from support import projects, wait_until

pytestmark = pytest.mark.slow


def block(page, start):
    text = (projects.ROOT / "docs" / page).read_text()
    return next(each for each in re.findall(r"```python\n(.*?)```", text, re.S) if each.startswith(start))


def test_the_outbox_page(app):
    app.write(block("outbox.md", "# shop.py"), "shop")
    projects.finish(app, sys.executable, "shop.py")
    assert "Published 1," in app.cli("relay", "shop", "--once", check=True).stdout
    app.worker(modules=["shop"])
    url = f"sqlite:///{app.directory}/shop.sqlite3"
    assert wait_until(lambda: projects.query(url, "SELECT cents FROM credits")) == [(500,)]


def test_the_flask_page(app):
    app.write(block("flask.md", "# app.py").replace('"site"', repr(app.namespace)), "app")
    worker = app.start(sys.executable, "-m", "flask", "jobs", "worker", "-p1")
    app.run("from app import create_app; create_app().test_client().post('/greet/Ada')")
    worker.wait_for_log("Hello Ada")


def test_the_django_page(app):
    shutil.copytree(projects.ROOT / "examples/django_shop", app.directory, dirs_exist_ok=True)
    app.write(block("django.md", "# shop/tasks.py"), "shop.tasks")
    app.write(block("django.md", "from django.test"), "shop.tests")
    app.write("urlpatterns = []", "shop.urls")
    printed = projects.finish(app, sys.executable, "manage.py", "test", env={"DATABASE_URL": None})
    assert "Ran 1 test" in printed
    assert "ada@example.com" in printed
