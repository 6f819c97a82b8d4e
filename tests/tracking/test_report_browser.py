"""The dashboard in headless Chromium, opened from disk with the network off."""

import os
import shutil

import pytest
from made_records import DIFFERS, HOSTILE, WITNESS, model_record, record, unmeasured, write
from msgspec.structs import replace

from samebits._tracking.dashboard.history import read_machines
from samebits._tracking.dashboard.site import write_site

pytestmark = pytest.mark.slow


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
    problems, context = [], browser.new_context(offline=True)

    def opened(records, width=1400):
        machines = read_machines([write(tmp_path / "all.jsonl", *records)], print)
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("file:") or problems.append(sent.url))
        page.goto(write_site(machines, tmp_path / "site").as_uri())
        return settled(page)

    yield opened
    context.close()
    assert not problems


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")
    return page


def traces(page, section, chart=0):
    script = "(chart) => chart.data.map(({name, x, y}) => [name, x, y])"
    return page.locator(f"#{section} .js-plotly-plot").nth(chart).evaluate(script)


def nights():
    for day in (1, 2, 3):
        night = {"day": day, "env": {"torch": "2.13.0", "driver": "580"} if day == 3 else {}}
        varies = {"checks": {"batch": DIFFERS}, "max_logit_drift": 0.01} if day == 3 else {}
        yield record("torch", **night, **varies)
        yield record("portable", **night)
        yield record("portable", "attention", "fp32", **night)
        yield unmeasured("skipped", "triton", **night)
        yield unmeasured("error", "mine", "softmax", **night)
        yield model_record(**night)


def test_a_cell_opens_its_witness_and_replay_command(visit):
    page = visit(nights())
    for answer in ("#changes .answer", "#trust .answer"):
        assert page.locator(answer).bounding_box()["y"] < 300
    page.get_by_label("torch, batch: differs").click()
    shown = page.locator("dialog").inner_text()
    assert WITNESS.text in shown and WITNESS.command in shown
    page.keyboard.press("Escape")
    page.get_by_label("torch, ngram: differs").click()
    assert "rounding: why" in page.locator("dialog").inner_text()


def test_the_charts_plot_the_records(visit):
    page = visit(nights())
    (_, speed, drift), (_, portable_speed, zero) = traces(page, "price")
    assert (speed, portable_speed, drift) == ([1], [pytest.approx(0.5)], [-2])
    assert zero < drift
    assert traces(page, "throughput")[0] == ["torch", [1, 4, 16, 256], [1, 2, 4, 16]]
    assert traces(page, "history", 1)[0] == ["torch", [0, 1, 2], [0.001] * 3]
    assert page.locator("#history .annotation-text").all_text_contents() == ["torch 2.13.0 +1"]
    assert "driver none → 580" in page.locator("#timeline").inner_text()
    for section in ("throughput", "history"):
        for choice in page.locator(f"#{section} .group option").all_text_contents():
            page.locator(f"#{section} .group").select_option(choice)
            assert settled(page).locator(f"#{section} .js-plotly-plot").count()


def test_filters_narrow_the_grids_and_charts_and_survive_a_reload(visit):
    page = visit(nights())

    def kernels():
        return settled(page).locator(".grid tr[data-case]:visible th .link").all_inner_texts()

    page.select_option("[name=op]", "matmul")
    assert kernels() == ["torch", "portable", "triton"]
    page.select_option("[name=show]", "changed")
    assert kernels() == [name for name, *_ in traces(page, "price")] == ["torch"]
    page.reload()
    assert kernels() == ["torch"]
    page.fill("[name=text]", "nothing like it")
    assert kernels() == [] and page.locator("#no-match").is_visible()


def test_the_theme_follows_the_system_and_the_button(visit):
    page = visit([record()])

    def is_dark():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour[4:].split(",")[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    assert not is_dark()


def test_a_phone_needs_no_sideways_scrolling(visit):
    page = visit([*nights(), record("a_very_long_name" * 8, day=3)], width=375)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize("name", [HOSTILE, "<a href='x'>y</a>", "__proto__"])
def test_users_text_stays_text(visit, name):
    witness = replace(WITNESS, text=name, command=name)
    timing = replace(record().timings[0], label=name, phase=name, unit=name)
    named = {"machine": name, "timings": (timing,)}
    checks = {name: replace(DIFFERS, witness=witness)}
    page = visit(
        [
            record(name, name, name, **named),
            record(name, name, name, 2, {"torch": name}, checks, run=name, **named),
            model_record(day=2, text=name, machine=name, run=name),
        ]
    )
    assert page.locator("img, svg a").count() == 0
    assert name[-29:] in page.locator("#price .legendtext").text_content()
    page.locator(".cell.differs").first.click()
    assert page.locator("dialog .command code").text_content() == name
    assert page.locator("img").count() == 0
