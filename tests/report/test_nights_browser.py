"""Nights as they really come, and what the first screen makes of them."""

import pytest
from msgspec.structs import replace

from made_records import (
    A100,
    BROKEN,
    COMMAND,
    DIFFERS,
    H100,
    SAME,
    SKIPPED,
    VARIES,
    WITNESS,
    emulated_record,
    engines_night,
    function_record,
    model_record,
    night,
    only,
    record,
    server_record,
    sharded,
    timings,
    unmeasured,
)
from samebits._core.suites.ops import checks_of

pytestmark = pytest.mark.slow


def text(page, selector):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def lines(page):
    return page.locator("#changes .finding > div > a:visible").all_inner_texts()


def dialog(page):
    page.wait_for_selector("dialog[open]")
    return text(page, "dialog")


def test_three_kernels_that_broke_get_three_lines_on_the_first_screen(visit):
    everything = dict.fromkeys(checks_of("attention"), DIFFERS)
    edits = {
        "attention/portable": {
            "checks": everything,
            "claims": tuple(everything),
            "max_logit_drift": 1.0,
        },
        "rmsnorm/fp32/torch": {"status": "error"},
        "softmax/bf16/portable": {"timings": timings(3e-3, 0.17)},
    }
    page = visit(night(1) + night(2, edits))
    assert lines(page) == [
        "torch crashes in rmsnorm fp32, k=8,n=8",
        "portable breaks a claim in 2 cases of attention",
        "portable got slower in softmax bf16, k=8,n=8",
    ]
    assert page.locator("#changes .finding").last.bounding_box()["y"] < 450
    assert text(page, "#changes .answer") == (
        "✕ 4 of 16 cases regressed. torch crashes in rmsnorm; "
        "portable breaks a claim in attention and got slower in softmax."
    )


def test_findings_that_do_not_fit_are_counted_and_named(visit):
    kernels = [f"k{number}" for number in range(9)]
    page = visit(night(1, kernels=kernels) + night(2, {"k8": BROKEN}, kernels, **VARIES))
    assert len(lines(page)) == 6 and lines(page)[0].startswith("k8 breaks a claim")
    page.get_by_text("3 more findings, for k5, k6 and k7").click()
    assert len(lines(page)) == 9


def test_a_finding_opens_its_own_check_and_copies_its_command(visit):
    layout = replace(DIFFERS, witness=replace(WITNESS, other={"layout": "a:odd"}))
    before, after = {"layout": layout}, {"layout": layout, "batch": DIFFERS}
    page = visit([record(checks=before), record(day=2, checks=after)])
    page.evaluate(
        "() => { navigator.clipboard.writeText = async (text) => { self.copied = text } }"
    )
    for way_in in ("#changes .finding a", "#trust .cell"):
        page.locator(way_in).click()
        page.locator("dialog .copy:visible").click()
        assert page.evaluate("self.copied") == COMMAND
        page.keyboard.press("Escape")


def test_a_rerun_of_one_op_leaves_the_nights_findings(visit):
    rerun = night(2, ops=["matmul"], run="again", hour=9, **only(op=["matmul"]))
    page = visit(night(1) + night(2) + rerun)
    assert text(page, "#changes .answer") == "✓ No regression in 16 cases."
    assert "again, measured 4 cases" in text(page, "#changes")
    page = visit(night(1) + night(2, {"attention/bf16/portable": BROKEN}) + rerun)
    assert lines(page) == ["portable breaks a claim in attention bf16, k=8,n=8"]


def open_machine(page, name):
    page.locator("#machines a", has_text=name).click()
    page.wait_for_url(f"**/machine-{name}-*")


def fleet(day, **fields):
    return night(day, machine="box-a", env=A100, **fields), night(day, machine="box-b", env=H100)


@pytest.mark.parametrize("stated", [True, False])
def test_the_overview_says_which_machine_missed_the_night(visit, stated):
    (a, b), (a_again, _) = fleet(1), fleet(2)
    page = visit([made if stated else replace(made, selected=None) for made in a + b + a_again])
    assert text(page, ".answer") == "box-b missed the latest run. No regression on box-a."
    open_machine(page, "box-b")
    assert "box-b missed the latest run, night-2" in text(page, "#changes")
    assert not lines(page) and "✓" not in text(page, "#changes")


def test_a_healthy_machines_page_holds_nothing_of_the_one_that_regressed(visit):
    upgraded = night(2, {"matmul/portable": BROKEN}, machine="box-a", env=A100 | {"torch": "9.9"})
    page = visit([*fleet(1)[0], *fleet(1)[1], *upgraded, *fleet(2)[1]])
    assert text(page, ".answer") == "box-a regressed. No regression on box-b."
    assert text(page, ".card:has-text('box-a') .tallies") == "portable = 6 ✕ 2 torch = 8"
    page.get_by_text("portable breaks a claim", exact=True).click()
    assert "night-2 on box-a" in dialog(page) and WITNESS.text in dialog(page)
    page.keyboard.press("Escape")
    open_machine(page, "box-b")
    assert text(page, "#changes .answer") == "✓ No regression in 16 cases."
    assert page.locator(":is(header, main) .failed:not(.legend *)").count() == 0
    assert not any(word in page.content() for word in ("9.9", "breaks a claim", "A100"))


def test_a_lost_shard_is_named_and_its_cases_have_not_vanished(visit):
    pair = [("node-a", H100), ("node-b", H100)]
    page = visit(sharded(night(1), *pair) + sharded(night(2), *pair)[::2])
    assert text(page, ".answer").startswith("node-b missed the latest run. The last run on node-a")
    assert "no record came from shard 2/2" in text(page, "main")
    assert "vanished" not in text(page, "main") and "✓" not in text(page, "main")


def test_the_engines_table_fits_the_first_screen(visit):
    emulated = {"emulated": "h100", "timings": ()}
    page = visit(engines_night(1, **emulated) + engines_night(2, **emulated), width=1366)
    rows, table = page.locator("#trust tbody tr"), page.locator("#trust table").bounding_box()
    assert rows.count() == 15 and table["y"] + table["height"] < 900
    assert page.locator("#trust .overflows").count() == 0
    assert text(page, "#trust .answer").startswith("On an emulated h100: cpu, liger, my_engine")
    assert "vllm-invariant emulated 0.32.0" in text(page, "#trust tbody th")
    assert "linear_attention" in text(page, "#trust thead")


def test_the_trust_table_keeps_shapes_apart_and_follows_the_filters(visit):
    def shaped(name, op, ratio, **fields):
        return record(op=op, case=f"{op}/mine/bf16/{name}", timings=timings(1e-3, ratio), **fields)

    thin = {"checks": {"batch": None}}
    smollm2 = [shaped("smollm2", "matmul", 2), shaped("smollm2", "softmax", 0.5)]
    page = visit([shaped("llama", "matmul", 9, **thin), *smollm2])
    assert text(page, "#trust tbody") == "mine ? = = 2 of 3 0.50 to 9.0×"
    assert "mine matmul bf16, llama batch not tried" in text(page, "#thin")
    page.fill("[name=text]", "smollm2")
    page.select_option("[name=op]", "matmul")
    assert text(page, "#trust tbody") == "mine = 1 of 1 2.0×" and page.is_hidden("#thin")
    assert text(page, "#trust .answer") == "mine gave the same bits in every check."
    page.click("#trust .cell")
    assert "matmul/mine/bf16/smollm2" in dialog(page)


def test_trust_must_be_earned_in_every_check_and_shape(visit):
    tonight = [
        record("varies"),
        record("varies", k=9, **VARIES),
        record("control", control=True),
        record("zeros", accurate=False),
        record("not-chosen", checks={"batch": None}),
        record("declined", checks={"batch": SKIPPED}),
        record("thin", checks={"batch": replace(SAME, trials=9, declined=5)}),
        record("good"),
        record("few", checks={"layout": None}),
        record("half"),
        unmeasured("skipped", "half", k=9),
        unmeasured("skipped", "absent"),
        unmeasured("error", "crashes"),
    ]
    later = [replace(made, run="tonight", env=record(day=4).env) for made in tonight]
    page = visit([record("dropped"), *later])
    assert "dropped from 2026-01-01" in text(page, "#trust tbody th")
    assert text(page, "#trust .answer") == (
        "good gave the same bits in every check. crashes and zeros failed. few gave the same bits "
        "in the checks that ran, but some did not run. half gave the same bits wherever enough was "
        "tried. Too little was tried to tell for declined, not-chosen and thin. The last run has "
        "no record of dropped. Bits differ for varies. Every case of absent was skipped."
    )


def test_a_busy_machines_timings_have_no_ratio_and_the_page_says_why(visit):
    page = visit([record(timings=(*timings(vs_torch=8.9, waited=0.9)[:3], timings()[3]))])
    assert "busy with other work during 3 of 4 timings" in text(page, "#trust")
    assert text(page, "#trust td.figure") == "machine busy"  # not the mean of those that are left
    page.click("#trust .cell")
    assert "machine was busy" in dialog(page) and "8.9" not in text(page, "body")


def test_a_phone_cuts_off_no_finding_and_no_figure(visit):
    edits = {"attention/portable": BROKEN, "softmax/bf16/torch": {"timings": timings(3e-3, 1)}}
    page = visit([*night(1), *night(2, edits), model_record(day=2)], width=360)
    cut_off = """(parts) => parts.filter((part) => part.checkVisibility() && (
        part.getBoundingClientRect().right > innerWidth || part.scrollWidth > part.clientWidth + 1
    )).map((part) => part.outerHTML)"""
    assert len(lines(page)) == 2 and page.locator(".grid td.figure:visible").count() == 48
    assert not page.locator(".finding *, .figure, .cell, .scroll").evaluate_all(cut_off)
    for label in ("tr.shape td", ".model tbody th"):  # not squeezed into a column of letters
        assert page.locator(label).first.bounding_box()["width"] > 180


def test_trust_says_how_far_the_same_bits_reach_and_how_little_was_tried(visit):
    page = visit(
        [
            record(checks={"batch": replace(SAME, counted={"M": (1, 257)})}),
            record("thin", checks={"batch": replace(SAME, trials=146, declined=144)}),
            server_record(evidence="text", machine="box"),
        ]
    )
    shown = text(page, "#trust")
    assert "for M ≤ 257" in shown and "M ≤ 257" in text(page, "#checks")
    assert "Too little was tried to tell for thin and vllm." in shown
    assert "144 of 146 trials" in shown and "no bits were compared" in shown


def test_no_tick_stands_beside_a_case_that_still_fails(visit):
    page = visit([record(day=day, **BROKEN) for day in (1, 2)])
    assert text(page, "#changes .answer") == "! No regression in 1 case. 1 case still fails."
    assert lines(page) == ["mine still breaks a claim in matmul bf16, k=8,n=8"]


def test_a_past_nights_link_opens_that_nights_record(visit):
    page = visit([record(), record(day=2, **VARIES), record(day=3)])
    page.locator("#timeline a", has_text="began to differ").click()
    for _ in range(2):
        assert "record of run night-2" in dialog(page) and COMMAND in dialog(page)
        page.reload()


def test_a_cells_link_holds_its_run(visit, build):
    page = visit([record()])
    page.get_by_label("mine, batch: same").click()
    for last, notice in [
        (2, "record of run night-1, as it was"),
        (9, "no record from run night-1"),
    ]:
        build([record(), *(record(day=day, output_digest="33") for day in range(2, last + 1))])
        page.reload()
        assert notice in dialog(page) and ("digest 22" in dialog(page)) == (last == 2)


def test_a_model_explains_itself(visit):
    accurate = {"accurate": True, "error": 0.056}
    page = visit([record("torch"), model_record(text="Il était", **accurate)])
    assert text(page, "#models h2") == text(page, "#filters a[href='#models']") == "Models"
    for word in ("stock", "model"):
        page.fill("[name=text]", word)
        assert page.is_visible("#models .sheet")
    shown = text(page, ".sheet")
    assert text(page, ".sheet td.figure >> nth=-1") == "0.01"  # its timing's, as in the charts
    for fact in (
        "ngram prompt lookup ≠ differs rounding 1 of 8",
        "after Il était, the token a becomes b",
        "110 of 114 drafts accepted; p/q strays from 1 by up to 0.12",
        "error 0.056 against fp32",
    ):
        assert fact in shown


def test_servers_functions_emulation_and_unknown_ops_explain_themselves(visit):
    page = visit(
        [
            function_record(checks={"variants": DIFFERS}),
            server_record(evidence="text", machine="box"),
            emulated_record(),
            record(op="fft", checks={"ranks": DIFFERS}),
        ]
    )
    server, function = (" ".join(card.split()) for card in page.locator(".sheet").all_inner_texts())
    assert "prefix a cold prompt against a cached one = same for 8 prompts" in server
    assert "text only, so a drift that changes no token is not seen" in server
    assert "for batch ≤ 64 (20 sizes)" in function and "no reference was given" in function
    assert "triton (emulated h100)" in text(page, "#trust .answer")
    assert page.get_by_label("mine, ranks: differs").is_visible()
    page.get_by_label("triton, batch: same").click()
    assert "No GPU ran" in dialog(page)
