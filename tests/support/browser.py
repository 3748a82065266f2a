"""Headless Firefox from conda-forge, under Selenium."""

import os
from contextlib import contextmanager

from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.firefox.service import Service

from jobs.dev.programs import install
from support.waiting import wait_until

DESKTOP = {"width": 1360, "height": 900}
PHONE = {"width": 375, "height": 740}


class Browser:
    """`errors` collects the pages' uncaught exceptions. `preferences` are Firefox's own."""

    def __init__(self, home, preferences=()):
        prefix = install("firefox", "geckodriver", "gtk3", "alsa-lib", "dbus")
        options = webdriver.FirefoxOptions()
        options.binary_location = str(prefix / "bin" / "FirefoxApp" / "firefox")
        options.add_argument("-headless")
        options.enable_bidi = True
        # With no DNS and no proxy, a page that needed another host would fail.
        for name, value in {
            "network.dns.disabled": True,
            "network.proxy.type": 0,
            **dict(preferences),
        }.items():
            options.set_preference(name, value)
        environment = {**os.environ, "LD_LIBRARY_PATH": str(prefix / "lib"), "HOME": str(home)}
        self.driver = webdriver.Firefox(
            options, Service(str(prefix / "bin" / "geckodriver"), env=environment)
        )
        self.errors = []
        self.driver.script.add_javascript_error_handler(lambda error: self.errors.append(error.text))
        self.resize(DESKTOP)

    def close(self):
        self.driver.quit()

    def resize(self, viewport):
        self.driver.browsing_context.set_viewport(
            context=self.driver.current_window_handle, viewport=viewport
        )

    def open(self, url):
        self.driver.get("about:blank")
        self.driver.get(url)

    def run(self, script, *args):
        return self.driver.execute_script(script, *args)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def find(self, selector, text="", timeout=30):
        """Wait for a visible element that holds this text."""
        __tracebackhide__ = True
        script = """
            const [selector, text] = arguments;
            const elements = [...document.querySelectorAll(selector)];
            return elements.find(e => e.checkVisibility() && e.textContent.includes(text));
        """
        return wait_until(
            lambda: self.run(script, selector, text),
            timeout,
            lambda: f"no {selector} with {text!r} in:\n{self.run('return document.body.innerText')}",
            interval=0.05,
        )

    def click(self, selector, text=""):
        def clicked():
            try:
                self.find(selector, text).click()
            except StaleElementReferenceException:
                return False
            return True

        wait_until(clicked)

    def type(self, selector, text):
        """Replace what a box holds."""
        self.find(selector).clear()
        self.find(selector).send_keys(text)

    def screenshot(self, name):
        """Into $SCREENSHOTS, if that is set."""
        if folder := os.environ.get("SCREENSHOTS"):
            self.driver.save_screenshot(f"{folder}/{name}.png")

    @contextmanager
    def other_tab(self, url):
        first = self.driver.current_window_handle
        self.driver.switch_to.new_window("window")
        try:
            self.driver.get(url)
            yield
        finally:
            self.driver.close()
            self.driver.switch_to.window(first)

    def press(self, *keys):
        webdriver.ActionChains(self.driver, duration=0).send_keys(*keys).perform()
