"""Workflows, in a real browser."""

from urllib.parse import urlencode

import pytest
from selenium.webdriver import Keys

import jobs
from support.dashboard import MARKUP, looks_right

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("module_database_app", ["postgresql"], indirect=True)]


def bars(browser, step):
    """The kind and the start, from 0 to 1, of each part of a step's bar."""
    script = """
        const start = e => e.offsetLeft / e.parentNode.offsetWidth;
        return [...document.querySelectorAll(arguments[0])].map(e => [e.classList[1], start(e)]);
    """
    return browser.run(script, f"[data-step='{step}'] .phase")


def test_a_run_is_found_read_and_signalled_by_keyboard(orders, runs_board, browser):
    big = 2**53 + 1
    run = orders.order.with_options(id=f"eu/7 %2F {MARKUP}").start("5500-secret", big)
    browser.open(f"{runs_board.url}#/workflows")
    browser.find("tr", "For the signal approval, times out in 3 days")
    browser.press("/", "bol")
    other = orders.changed.start()
    browser.find("tr", other.id)  # The page has been drawn again.
    browser.find(".troubled .warn", "Stopped1")
    looks_right(browser, "workflows")
    browser.press("d", Keys.ENTER)
    browser.find("section header", "1 run ")
    browser.find("td a", run.id).send_keys(Keys.ENTER)
    browser.find("h1", "orderWaiting")
    browser.open(browser.driver.current_url)
    browser.find("summary", "Signal · times out in 3 days")
    assert [kind for kind, _ in bars(browser, 1)] == ["queued", "failed"] * 2 + ["queued", "running"]
    assert dict(bars(browser, 3))["waiting"] > 0.01  # The charge keeps its room beside three days.
    browser.find("summary", "charge").send_keys(Keys.ENTER)
    browser.find("details[open] pre", str(big))
    assert "secret" not in browser.find("main").text
    looks_right(browser, "run")

    browser.find(".tools button", "Signal").send_keys(Keys.ENTER)
    assert browser.find("#question [name=name]").get_property("value") == "approval"
    browser.press(f'{{"sum": {big}', Keys.TAB, Keys.TAB, Keys.ENTER)
    browser.find("#question [role=alert]", "not valid JSON")
    looks_right(browser, "run-signal")
    browser.press(Keys.ESCAPE)
    browser.click(".tools button", "Signal")
    browser.find("#question textarea").send_keys("}")
    browser.click("#question button", "Send")
    assert run.result("30s") == {"sum": big}
    browser.find("h1", "Done")
    browser.find("details[open]", "charge")
    browser.click("summary a", "saga")
    browser.find("h1", "sagaDone")
    browser.click("dd a", run.id)
    browser.find("h1", "orderDone")


def test_a_failed_compensation_is_found_among_10000_steps_and_given_up(orders, runs_board, browser):
    run = orders.lengthy.start(4321, 5678)
    browser.open(f"{runs_board.url}#/run?{urlencode({'id': run.id})}")
    browser.click(".notice a", "Go to step 4,322")
    browser.find("details[open]:focus-within", "broken-undo does not work")
    looks_right(browser, "run-long")
    browser.click("button", "Last")
    browser.find("section header", "Steps 9,901 to 10,000 of 10,000")
    browser.type("[name=step]", f"150{Keys.ENTER}")
    browser.find("details[open][data-step='150']")
    browser.click(".tools button", "Give up")
    browser.click("#question button", "Give it up")
    browser.find("h1", "Failed")
    browser.click(".tools button", "Retry")
    browser.find("#question", "has been compensated")
    browser.click("#question button", "Retry with force")
    browser.find(".toast", "though it was compensated")


def test_the_playground_starts_runs_and_a_question_about_an_older_state_is_refused(runs_board, browser):
    browser.open(f"{runs_board.url}#/playground")
    browser.click("button", "Place three orders")
    browser.find("tr[data-key^=playground-pen]", "Done", timeout=90)
    browser.find("tr[data-key^=playground-piano]", "Failed")
    browser.find("tr[data-key^=playground-phone]", "For the signal approval")
    browser.click("td a", "playground-phone")
    browser.click(".tools button", "Cancel")
    jobs.signal(browser.find(".heading code").get_property("textContent"), "approval")
    browser.find("h1", "Done")
    browser.click("#question button", "Cancel the run")
    browser.find("#question [role=alert]", "has changed since you saw it")
