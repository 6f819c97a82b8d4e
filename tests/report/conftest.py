"""The dashboard in headless Chromium, opened from disk with the network off."""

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
def visit(browser, tmp_path):
    """Opens a site made from records. An error, an alert or a request elsewhere fails the test."""
    problems, contexts = [], []

    def opened(records, address="", charts=False, width=1400):
        path = write(tmp_path / "all.jsonl", *records)
        assert samebits("report", path, "--out", tmp_path / "site").status == 0
        if not charts:  # which cost seconds
            for name in ("plotly.min.js", "charts.js"):
                (tmp_path / "site/samebits" / name).write_text("")
        size = {"width": width, "height": 900}
        contexts.append(browser.new_context(offline=True, viewport=size, has_touch=width < 700))
        page = contexts[-1].new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("file:") or problems.append(sent.url))
        page.goto((tmp_path / "site/index.html").as_uri() + address)
        if charts:
            page.wait_for_selector("body[aria-busy=false]")
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not problems
