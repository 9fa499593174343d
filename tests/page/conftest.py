import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.apps import hosting
from tests.support.requirements import unavailable

# Chromium would otherwise call its maker's services.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

DEADLINE_MS = 120_000  # Only a guard against hangs.
expect.set_options(timeout=DEADLINE_MS)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("chromium is not on PATH; install it with your system's package manager")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a breach of the policy, or a request to a second origin."""
    complaints, origins = [], set()

    def note(message):
        refused_by_server = message.text.startswith("Failed to load resource")
        if message.type in ("error", "warning") and not refused_by_server:
            complaints.append(message.text)

    with browser.new_context() as context:
        context.set_default_timeout(DEADLINE_MS)
        page = context.new_page()
        page.on("console", note)
        page.on("pageerror", complaints.append)
        page.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield page
        page.unroute_all(behavior="ignoreErrors")
    assert not complaints
    assert len(origins) == 1


@pytest.fixture(scope="module")
def hosted(tiny):
    with hosting(tiny(), threads=1) as (_, server):
        yield server
