import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import needs
from tests.support.cluster import PATIENCE_S
from tests.ui.tab import Tab

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other modules' async tests cannot have.
def browser():
    program = needs.program("chromium", "chromium")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def tab(browser):
    context = browser.new_context()
    context.set_default_timeout(PATIENCE_S * 1000)
    tab = Tab(context.new_page())
    yield tab
    context.close()
    tab.check()
