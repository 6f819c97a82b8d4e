"""The dashboard in headless Chromium, which may ask for nothing but the site's own files."""

import os
import shutil

import pytest

from command_line import samebits
from made_records import write


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def build(tmp_path):
    """Builds the site from records, always in the same folder."""

    def built(records):
        path = write(tmp_path / "all.jsonl", *records)
        assert samebits("report", path, "--out", tmp_path / "site").status == 0
        return tmp_path / "site"

    return built


@pytest.fixture
def visit(browser, build):
    """Opens a site made from records. An error, an alert or a request elsewhere fails the test."""
    problems, context = [], browser.new_context(has_touch=True)
    context.set_default_timeout(90_000)

    def opened(records, address="", charts=False, width=1400, served_at=None):
        index = (build(records) / "index.html").as_uri() if served_at is None else served_at
        home = index.rpartition("/")[0]
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        if not charts:  # which cost seconds
            page.route("**/plotly-*", lambda request: request.fulfill(body=""))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda sent: sent.url.startswith(home) or problems.append(sent.url))
        page.goto(index + address)
        if charts:
            page.wait_for_selector("body[aria-busy=false]")
        return page

    yield opened
    context.close()
    assert not problems
