"""Fixtures for headless Chromium."""

import os
import shutil

import pytest
from requirements import skip_or_fail
lazy from playwright.sync_api import sync_playwright

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """A Chromium instance. Playwright runs an event loop in this thread, so it must end with the module."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if executable is None:
        skip_or_fail("Chromium is not on PATH")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(
            executable_path=executable, args=CHROMIUM_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        yield chromium
        chromium.close()


@pytest.fixture
def page(browser):
    """A new tab with a desktop-sized viewport."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    yield page
    page.close()


def collect_page_errors(page):
    """Return a list to which every later script error, dialog and network request of `page` is appended."""
    errors = []

    def on_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def on_request(request):
        if not request.url.startswith("file:"):
            errors.append(request.url)

    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", on_dialog)
    page.on("request", on_request)
    return errors
