"""The dashboard's charts, filters and address."""

import itertools
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from made_records import (
    COMMAND,
    DIFFERS,
    HOSTILE,
    SAME,
    VARIES,
    WITNESS,
    model_record,
    night,
    record,
    timings,
    unmeasured,
)

pytestmark = pytest.mark.slow


def settled(page):
    page.wait_for_selector("body[aria-busy=false]")
    return page


def traces(page, section, chart=0):
    script = "(chart) => chart.data.map(({name, x, y}) => [name, x, y])"
    return page.locator(f"#{section} .js-plotly-plot").nth(chart).evaluate(script)


def nights():
    for day in (1, 2, 3):
        tonight = {"day": day, "env": {"torch": "2.13.0", "driver": "580"} if day == 3 else {}}
        varies = {"checks": {"batch": DIFFERS}, "max_logit_drift": 0.01} if day == 3 else {}
        yield record("torch", **tonight, **varies)
        yield record("portable", **tonight)
        yield record("portable", "attention", "fp32", **tonight)
        yield unmeasured("skipped", "triton", **tonight)
        yield unmeasured("error", "mine", "softmax", **tonight)
        yield model_record(**tonight)


def test_a_cell_opens_its_witness_and_replay_command(visit):
    page = visit(nights())
    for answer in ("#changes .answer", "#trust .answer"):
        assert page.locator(answer).bounding_box()["y"] < 450
    page.get_by_label("torch, batch: differs").click()
    shown = page.wait_for_selector("dialog[open]").inner_text()
    assert WITNESS.text in shown and COMMAND in shown
    page.keyboard.press("Escape")
    page.get_by_label("torch, ngram: differs").click()
    assert "rounding: why" in page.wait_for_selector("dialog[open]").inner_text()


def test_the_charts_plot_the_records(visit):
    page = visit(nights(), charts=True)
    (_, speed, drift), (_, portable_speed, zero) = traces(page, "price")
    assert (speed, portable_speed, drift) == ([1], [pytest.approx(0.5)], [-2])
    assert zero < drift
    assert traces(page, "throughput")[0] == ["torch", [1, 4, 16, 256], [1, 2, 4, 16]]
    assert traces(page, "history", 1)[0] == ["torch", [0, 1, 2], [0.001] * 3]
    page.evaluate("document.querySelector('.js-plotly-plot').id = 'first'")
    page.screenshot(full_page=True)  # which resizes the page, and must not blank its charts
    assert page.locator("#first").count() == 1
    assert page.locator("#history .annotation-text").all_text_contents() == ["torch 2.13.0 +1"]
    assert "driver none → 580" in page.locator("#timeline").inner_text()
    for section in ("throughput", "history"):
        for choice in page.locator(f"[name={section}] option").all_text_contents():
            page.locator(f"[name={section}]").select_option(choice)
            assert settled(page).locator(f"#{section} .js-plotly-plot").count()


def test_the_price_tells_thin_from_differing_and_one_shape_from_another(visit):
    thin = {"checks": {"batch": None}}
    page = visit(
        [record("a"), record("b", **thin), record("c", **VARIES), record("a", k=9)], charts=True
    )
    assert page.locator("#price h3 .shape").all_inner_texts() == ["k=8,n=8", "k=9,n=8"]
    looks = "(chart) => chart.data.map((t) => [t.marker.symbol.endsWith('-open'), t.text[0]])"
    assert page.locator("#price .js-plotly-plot").first.evaluate(looks) == [
        *([False, ""], [False, "?"], [True, ""])
    ]


@pytest.mark.parametrize("script", ["plotly", "history-data"])
def test_charts_whose_script_is_missing_say_so(visit, build, script):
    site = build([record()])
    for path in site.glob(f"samebits/{script}-*"):
        path.unlink()
    page = visit(None, served_at=(site / "index.html").as_uri(), charts=script == "plotly")
    assert settled(page).locator(".charts >> text=did not load").count() == 3


class Caching(SimpleHTTPRequestHandler):
    """Lets the browser keep scripts for ten minutes, as GitHub Pages does."""

    def end_headers(self):
        self.send_header("Cache-Control", "max-age=600" if ".js" in self.path else "no-store")
        super().end_headers()


def test_a_reload_after_a_rebuild_shows_the_new_night(visit, build):
    first = [record("b", timings=timings(2e-3))]
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Caching, directory=build(first))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/index.html"
            page = visit(None, served_at=url, charts=True)
            build([*first, record("a", day=2), record("b", day=2, timings=timings(2e-3))])
            page.reload()
            assert traces(settled(page), "history", 1) == [
                *(["a", [1], [0.001]], ["b", [0, 1], [0.002, 0.002]])
            ]
        finally:
            server.shutdown()


def test_filters_narrow_the_grids_and_charts_and_survive_a_reload(visit):
    page = visit(nights(), charts=True)

    def kernels():
        return settled(page).locator(".grid tr[data-case]:visible th .link").all_inner_texts()

    page.select_option("[name=op]", "matmul")
    assert kernels() == ["torch", "portable", "triton"]
    page.select_option("[name=show]", "changed")
    assert kernels() == [name for name, *_ in traces(page, "price")] == ["torch"]
    page.reload()
    assert kernels() == ["torch"]
    page.fill("[name=text]", "nothing like it")
    assert kernels() == [] and page.is_visible("#trust >> text=No case matches")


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


def test_a_models_price_comes_from_its_two_runs(visit):
    invariant = model_record(day=2, kernel="invariant", seconds=0.125, max_logit_drift=0.0)
    page = visit([model_record(), invariant], charts=True)
    speeds = [(name, x) for name, x, _ in traces(page, "price")]
    assert speeds == [("torch", [1]), ("invariant", [pytest.approx(0.8)])]


def test_back_and_another_machine_keep_the_page_and_the_address_together(visit):
    page = visit(night(1) + night(1, machine="other"), "?machine=box")
    page.wait_for_url("**/machine-box-*")
    page.select_option("[name=op]", "matmul")
    page.click("a[href='#history']")
    page.select_option("[name=dtype]", "bf16")
    page.get_by_label("torch, batch: same").locator("visible=true").click()
    page.wait_for_selector("dialog[open]")
    for count in (2, 4):
        page.go_back()
        page.wait_for_selector("dialog", state="hidden")
        page.get_by_text(f"{count} of 16 cases").wait_for()
    assert page.input_value("[name=dtype]") == ""
    page.locator("#machines a", has_text="other").click()
    page.wait_for_url("**/machine-other-*.html?op=matmul#history")
    page.get_by_text("4 of 16 cases").wait_for()


def test_a_link_to_the_index_keeps_its_machine(visit):
    first = [record(day=2, machine="a")]
    query = "?" + visit(first).url.partition("?")[2]
    page = visit([record(machine="older"), *first], query)
    page.wait_for_url("**/machine-a-*.html")


def test_a_link_holds_the_chosen_case_and_phase_and_lands_on_its_section(visit):
    page = visit(night(1, ops=["matmul", "softmax"]), "#history", charts=True)
    assert 0 <= page.locator("#history").bounding_box()["y"] < 100
    choices = {"phase": "prefill", "history": "softmax · bf16 · k=8,n=8"}
    for name, choice in choices.items():
        page.select_option(f"[name={name}]", choice)
    page.reload()
    assert {name: settled(page).input_value(f"[name={name}]") for name in choices} == choices


def test_the_keyboard_reaches_the_filters_before_any_cell(visit):
    page = visit(nights())
    page.focus("[name=text]")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement === document.querySelector('.cell')")


def test_a_phone_scrolls_over_charts_that_tell_fourteen_kernels_apart(visit):
    kernels = [*(f"kernel-{number}" for number in range(13)), "a_very_long_name" * 8]
    records = [record(k, day=d, env={"torch": f"2.{d}"}) for d in range(1, 13) for k in kernels]
    page = visit(records, "#throughput", charts=True, width=375)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    chart = page.locator("#throughput .js-plotly-plot").first
    markers = chart.evaluate("(chart) => chart.data.map((trace) => trace.marker)")
    assert len({m["color"] for m in markers}) == len({m["symbol"] for m in markers}) == 14

    for plot in page.locator(".js-plotly-plot").all():
        labels = plot.locator(".xtick text, .ytick text, .annotation-text, .legendtext, .xtitle")
        boxes = labels.evaluate_all("(all) => all.map((label) => label.getBoundingClientRect())")
        for a, b in itertools.combinations(boxes, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 2

    before, y = page.evaluate("scrollY"), chart.bounding_box()["y"] + 200
    touch = page.context.new_cdp_session(page)
    for kind, step in [("touchStart", 0), *(("touchMove", step) for step in range(1, 6))]:
        points = [{"x": 200, "y": y - 30 * step}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {before}")
    assert chart.evaluate("(chart) => chart.layout.yaxis.autorange")


@pytest.mark.parametrize("name", [HOSTILE, "<a href='x'>y</a>", "__proto__"])
def test_users_text_stays_text(visit, name):
    witness = replace(WITNESS, text=name)
    timing = replace(record().timings[0], label=name, phase=name, unit=name)
    named = {"machine": name, "timings": (timing,)}
    checks = {name: replace(DIFFERS, witness=witness)}
    page = visit(
        [
            record(name, name, name, checks={name: SAME}, **named),
            record(name, name, name, 2, {"torch": name}, checks, run=name, **named),
            model_record(day=2, text=name, machine=name, run=name),
        ],
        charts=True,
    )
    assert page.locator("img, svg a").count() == 0
    assert name[-23:] in page.locator("#price .legendtext").first.text_content()
    page.locator("#changes .finding a").first.click()
    assert page.locator("dialog .witness").text_content() == name
    assert page.locator("img").count() == 0
