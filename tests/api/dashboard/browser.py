"""Chromium against a real gateway. Playwright's API blocks, so it runs in a dedicated thread."""

import atexit
import shutil
import tempfile
from functools import cache, partial, wraps
from threading import Thread
from unittest import SkipTest

from playwright.sync_api import expect, sync_playwright
from twisted.internet import reactor
from twisted.internet.defer import maybeDeferred
from twisted.internet.threads import blockingCallFromThread, deferToThreadPool
from twisted.python.threadpool import ThreadPool

CHROMIUM_EXECUTABLE = shutil.which("chromium") or shutil.which("chromium-browser")
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
VIEWS = ("Overview", "Requests", "Quality", "Models", "Media", "Playground")
TIMEOUT_MS = 20_000


def launch_browser(playwright, home_directory):
    return playwright.chromium.launch(
        executable_path=CHROMIUM_EXECUTABLE, args=CHROMIUM_FLAGS, env={"HOME": home_directory}
    )


class SharedChromium:
    """One Chromium instance, shared by all tests in the process."""

    def __init__(self):
        self.thread_pool = ThreadPool(1, 1)
        self.thread_pool.threadFactory = partial(Thread, daemon=True)
        self.thread_pool.start()
        self.thread_pool.callInThread(self._start_browser)
        atexit.register(self.thread_pool.stop)
        atexit.register(self.thread_pool.callInThread, self._stop_browser)

    def _start_browser(self):
        expect.set_options(timeout=TIMEOUT_MS)
        self._home_directory = tempfile.mkdtemp()
        self._playwright = sync_playwright().start()
        self.browser = launch_browser(self._playwright, self._home_directory)

    def _stop_browser(self):
        self.browser.close()
        self._playwright.stop()
        shutil.rmtree(self._home_directory, ignore_errors=True)

    def run_test(self, test_case, test, options):
        """Run `test`. Assert that the page had no errors and requested only its gateway."""
        with self.browser.new_context(**options) as context:
            context.set_default_timeout(TIMEOUT_MS)
            page, page_errors, urls = context.new_page(), [], []
            page.on("pageerror", lambda error: page_errors.append(error.stack))
            page.on(
                "console",
                lambda message: _is_console_error(message) and page_errors.append(message.text),
            )
            page.on("request", lambda request: urls.append(request.url))
            page.clock.install()
            test(test_case, page)
            assert page_errors == []
            assert all(url.startswith(f"{test_case.anvil.url}/") for url in urls)
            assert context.cookies() == []


get_chromium = cache(SharedChromium)


def run_in_browser(**options):
    """Decorate a test that takes a page. It must use `call_on_reactor` for the gateway or fakes."""

    def wrap_test(test):
        def run_test(test_case):
            if CHROMIUM_EXECUTABLE is None:
                raise SkipTest("chromium is not on PATH.")
            browser = get_chromium()
            return deferToThreadPool(
                reactor, browser.thread_pool, browser.run_test, test_case, test, options
            )

        wraps(test)(run_test)
        del run_test.__wrapped__  # Otherwise pytest looks for a fixture named `page`.
        return run_test

    return wrap_test


def call_on_reactor(function, *args, **kwargs):
    return blockingCallFromThread(reactor, maybeDeferred, partial(function, *args, **kwargs))


def open_view(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()


def wait_for_refresh(page):
    """Advance the page's clock to its next poll, and wait for the response."""
    with page.expect_response("**/v1/**"):
        page.clock.fast_forward(2000)


def sign_in(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def _is_console_error(message):
    return message.type == "error" and not message.text.startswith("Failed to load resource")
