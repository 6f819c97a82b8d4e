"""Nights as they really come, and what the first screen makes of them."""

import pytest
from msgspec.structs import replace

from made_records import (
    BROKEN,
    DIFFERS,
    H100,
    SAME,
    SKIPPED,
    VARIES,
    WITNESS,
    emulated_record,
    function_record,
    model_record,
    night,
    record,
    server_record,
    sharded,
    timings,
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
        "torch crashes in rmsnorm fp32",
        "portable breaks a claim in 2 cases of attention",
        "portable got slower in softmax bf16",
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
    layout = replace(DIFFERS, witness=replace(WITNESS, command="samebits replay … layout"))
    before, after = {"layout": layout}, {"layout": layout, "batch": DIFFERS}
    page = visit([record(checks=before), record(day=2, checks=after)])
    page.evaluate(
        "() => { navigator.clipboard.writeText = async (text) => { self.copied = text } }"
    )
    for way_in in ("#changes .finding a", "#trust button.chip"):
        page.locator(way_in).click()
        page.locator("dialog .copy:visible").click()
        assert page.evaluate("self.copied") == WITNESS.command
        page.keyboard.press("Escape")


def test_a_rerun_of_one_op_leaves_the_nights_findings(visit):
    rerun = night(2, ops=["matmul"], run="again", hour=9)
    page = visit(night(1) + night(2) + rerun)
    assert text(page, "#changes .answer") == "✓ No regression in 16 cases."
    assert "again, measured only a part" in text(page, "#changes")
    page = visit(night(1) + night(2, {"attention/bf16/portable": BROKEN}) + rerun)
    assert lines(page) == ["portable breaks a claim in attention bf16"]


def test_a_claim_that_breaks_as_shards_swap_shows_on_both_pages(visit):
    machines = [("node-a", H100), ("node-b", H100)]
    tonight = night(2, {"matmul/bf16/portable": BROKEN})
    page = visit(sharded(night(1), *machines) + sharded(tonight, *machines[::-1]))
    for name, _ in machines:
        page.locator("#machines a", has_text=name).click()
        page.wait_for_url(f"**/machine-{name}-*")
        assert lines(page) == ["portable breaks a claim in matmul bf16"]
        assert "portable failed." in text(page, "#trust .answer")


@pytest.mark.parametrize(
    ("records", "caveat"),
    [
        ([record(checks=dict.fromkeys(checks_of("matmul")[2:], SKIPPED))], "only 2 of 7 checks"),
        ([record(checks={"batch": replace(SAME, trials=146, declined=144)})], "144 of 146 trials"),
        (
            night(1, {"matmul": {"status": None}}, ["mine"], status="skipped"),
            "6 of 8 cases skipped",
        ),
        ([server_record(evidence="text")], "no bits were compared"),
        ([record(), record("torch", "softmax", day=5, **VARIES)], "last ran 2026-01-01"),
    ],
)
def test_trust_says_how_little_was_tried(visit, records, caveat):
    shown = text(visit(records), "#trust")
    assert caveat in shown and "gave the same bits" not in shown


def test_trust_says_how_far_the_same_bits_reach(visit):
    page = visit([record(checks={"batch": replace(SAME, counted={"M": (1, 257)})})])
    assert "for M ≤ 257" in text(page, "#trust") and "M ≤ 257" in text(page, "#checks")


def test_no_tick_stands_beside_a_case_that_still_fails(visit):
    page = visit([record(day=day, **BROKEN) for day in (1, 2)])
    assert text(page, "#changes .answer") == "! No regression in 1 case. 1 case still fails."
    assert lines(page) == ["mine still breaks a claim in matmul bf16"]


def test_a_past_nights_link_opens_that_nights_record(visit):
    page = visit([record(), record(day=2, **VARIES), record(day=3)])
    page.locator("#timeline a", has_text="began to differ").click()
    for _ in range(2):
        assert "record of run night-2" in dialog(page) and WITNESS.command in dialog(page)
        page.reload()


def test_a_model_explains_itself(visit):
    accurate = {"accurate": True, "error": 0.056}
    shown = text(visit([model_record(text="Il était", **accurate)]), ".sheet")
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
    server, function = (" ".join(own.split()) for own in page.locator(".sheet").all_inner_texts())
    assert "prefix a cold prompt against a cached one = same for 8 prompts" in server
    assert "text only, so a drift that changes no token is not seen" in server
    assert "for batch ≤ 64 (20 sizes)" in function and "no reference was given" in function
    assert "triton (emulated h100)" in text(page, "#trust .answer")
    assert page.get_by_label("mine, ranks: differs").is_visible()
    page.get_by_label("triton, batch: same").click()
    assert "No GPU ran" in dialog(page)
