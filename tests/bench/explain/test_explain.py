"""`samebits explain`: the ranges of sizes, what they leave out, and the page."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from command_line import samebits
from in_process import InProcess
from samebits._bench.explain import driver, host
from samebits._bench.explain.ranges import Scan

pytestmark = pytest.mark.slow

KERNELS = Path(__file__).with_name("ordered_kernels.py")
HEADS = "heads=2,kv_heads=1,head_dim=16"


@pytest.fixture(autouse=True)
def fewer_sizes(monkeypatch, request):
    if "isolated" not in request.node.name:
        monkeypatch.setattr(driver, "Worker", InProcess)
    monkeypatch.setattr(host, "_EVERY_SIZE", 96)
    monkeypatch.setattr(host, "_LARGEST", 2048)


def explain(kernel, *more, op="matmul", shape="k=32,n=16"):
    kernel = kernel if kernel in ("torch", "portable") else f"{KERNELS}:{kernel}"
    options = ["--op", op, "--kernel", kernel, "--shape", shape, "--device", "cpu"]
    return samebits("explain", *options, "--time-limit", 2000, *more)


def test_narrow_bands_returns_and_far_edges_are_exact():
    ran = explain("by_size", "--json")
    split, chain, band = ran.json["regimes"]
    assert ran.status == 0
    assert split["sizes"][:5] == [1, 2, 3, 4, 1501]
    assert (chain["sizes"][0], chain["sizes"][-1], band["sizes"]) == (5, 1500, [77])
    assert split["order"] == "2 parts of 16, each left to right, added together; in fp32"
    assert chain["order"] == "left to right; in fp32"
    assert band["order"].startswith("8 lanes (k mod 8)")


def test_the_words_the_page_and_a_broken_claim(tmp_path):
    ran = explain("boastful", "--out", tmp_path / "new/page.html")
    assert ran.status == 1 and "broken claim" in ran.words
    assert "M 1–4, 1501–2049: 2 parts of 16" in ran.words
    assert "M 5–76, 78–1500: left to right" in ran.words
    assert "Every size up to 96 was tried" in ran.words and "known past 2049" in ran.words
    page = (tmp_path / "new/page.html").read_text(encoding="utf-8")
    assert page.count('class="tree"') == 3 and "M 5–76, 78–1500" in page
    assert not re.search(r"<script|<link|src=|url\(|href=\"[^#]", page)


def test_sizes_whose_rows_differ_are_told_together():
    ran = explain("last_rows_differ")
    assert "M 1–3: 8 lanes" in ran.words and "M 4, 8, 12," in ran.words
    assert re.search(
        r"sets of sizes, each with bits of its own.* rows 0–3 as at M = 4; row 4 as at M = 1",
        ran.words,
    )


def test_bits_that_change_between_calls_are_shared_with_nothing():
    ran = explain("at_random", "--json", "--dtype", "fp32", shape="k=8,n=16")
    for regime in ran.json["regimes"]:
        assert len(regime["sizes"]) == 1 and regime["order"] is None
        assert "between identical calls" in regime["note"]
    assert len(ran.json["regimes"]) > 96


def test_isolated_sizes_that_fail_are_left_out_and_the_rest_explained(tmp_path):
    ran = explain("unreliable", "--json", "--out", tmp_path / "page.html", shape="k=8,n=4")
    (regime,) = ran.json["regimes"]
    left_out = {each["cause"]: each["sizes"] for each in ran.json["left_out"]}
    assert left_out == {"declined": [3], "not finite": [5], "failed": [9, 17]}
    assert ran.status == 1 and regime["sizes"][:7] == [1, 2, 4, 6, 7, 8, 10]
    assert regime["order"] == "left to right; in fp32"
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "svg" in tags and "b" not in tags  # the kernel's message holds <b>


def test_a_kernel_that_declines_everything_is_inconclusive():
    ran = explain("declines")
    assert ran.status == 3 and "Nothing could be compared" in ran.words


def test_a_short_time_limit_says_what_was_not_tried():
    ran = explain("left_to_right", "--time-limit", 1e-9)
    assert "Nothing is known past 1." in ran.words and "were tried: the time ran out" in ran.words
    assert "order unknown: the time ran out" in ran.words and ran.status == 0


def test_a_cut_that_the_caller_did_not_ask_for_is_inconclusive(monkeypatch):
    monkeypatch.setattr(driver, "_DEFAULT_SECONDS", (1e-9, 90))
    ran = samebits("explain", "--op", "rmsnorm", "--kernel", "portable", "--shape", "width=16")
    assert ran.status == 3 and "the time ran out" in ran.words


def test_a_size_that_cannot_be_emulated_is_inconclusive():
    ran = explain("not_emulated_at_9", "--json")
    assert ran.status == 3 and [lost["sizes"] for lost in ran.json["left_out"]] == [[9]]


def test_other_ops_have_ranges_and_no_order():
    found = explain("rmsnorm", "--json", "--dtype", "fp32", op="rmsnorm", shape="width=16").json
    assert [regime["order"] for regime in found["regimes"]] == [None, None]
    assert found["regimes"][1]["sizes"] == [20, 21, 22]


def test_attention_says_which_kind_of_call_changed(monkeypatch):
    monkeypatch.setattr(host, "MAX_REQUESTS", 8)
    ran = explain("attention", "--dtype", "fp32", op="attention", shape=f"{HEADS},context=16")
    assert "B 1–5:" in ran.words
    assert "B 6–8: differs from B = 1 in decode at context 16 Every" in ran.words


def test_an_edge_that_time_left_open_is_not_closed_by_guessing():
    allowed = {1, 100, 50}
    scan = Scan(lambda size, _: {"": bytes([size > 70])}, allowed.__contains__)
    scan.visit([1, 100])
    assert [regime.sizes for regime in scan.regimes] == [[1, 50], [100]]


@pytest.mark.parametrize(
    "words",
    [["--op", "matmull"], ["--dtype", "int8"], ["--out", "notes.txt"], ["--time-limit", "0"]],
)
def test_bad_usage(words):
    ran = explain("torch", *words)
    assert ran.status == 2 and ran.err.startswith("samebits: ")


@pytest.mark.parametrize(
    "content", ["<html>My notes</html>", "<!doctype html><title>m · samebits locate</title>"]
)
def test_out_replaces_only_its_own_page(tmp_path, content):
    page = tmp_path / "page.html"
    page.write_text(content, encoding="utf-8")
    ran = explain("declines", "--out", page)
    assert (ran.status, ran.out, page.read_text(encoding="utf-8")) == (2, "", content)
    page.write_text("")
    assert [explain("declines", "--out", page).status for _ in range(2)] == [3, 3]
