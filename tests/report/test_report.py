import html
import re

import pytest
from msgspec.structs import replace

from command_line import samebits
from made_records import (
    A100,
    BROKEN,
    H100,
    SAME,
    SKIPPED,
    VARIES,
    emulated_record,
    model_record,
    night,
    record,
    sharded,
    timings,
    unmeasured,
    write,
)
from samebits._gate.runs import read_runs
from samebits._report.dashboard.data import history_data
from samebits._report.dashboard.history import read_history
from samebits._report.dashboard.page import page_of
from samebits._report.dashboard.trust import trust_sentence, trust_table
from samebits._report.gate.summary import findings, headline


@pytest.fixture
def page(tmp_path):
    def made(*records, machine="box"):
        history = read_history(read_runs([write(tmp_path / "all.jsonl", *records)], print))
        return page_of(history.machines[machine], history)

    return made


def titles(changes):
    return [finding.title for finding in findings(changes) if finding.topic != "is new"]


def words(page, section):
    inside = re.search(rf'<section id="{section}".*?</section>', page.read_text(), re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inside)).split())


def test_the_first_screen_says_what_changed_and_what_to_trust(tmp_path):
    upgrade = {"day": 2, "env": {"torch": "2.13.0"}}
    write(tmp_path / "in/b/old.jsonl", record("torch"), record("portable"))
    write(
        tmp_path / "in/a.jsonl", record("torch", **upgrade, **VARIES), record("portable", **upgrade)
    )
    status, out, _ = samebits("report", tmp_path / "in", "--out", tmp_path / "site")
    assert status == 0 and "2 runs on 1 machine" in out
    page = tmp_path / "site/index.html"
    for text in ("1 of 2 cases regressed", "torch 2.11.0 → 2.13.0", "batch went from same to"):
        assert text in words(page, "changes")
    assert "portable gave the same bits in every check." in words(page, "trust")
    loaded = re.findall(r'(?:src|href)="([^"#?]+)"', page.read_text())
    assert all((page.parent / name).is_file() for name in loaded if name != "data:,")


def test_machines_get_pages_of_their_own_inside_the_folder(tmp_path):
    names = ["../up", "A B", "a-b", "index", "x" * 500]
    path = write(tmp_path / "r.jsonl", *(record(machine=n, day=d) for d, n in enumerate(names, 1)))
    assert samebits("report", path, "--out", tmp_path / "site")[0] == 0
    assert len(list(tmp_path.glob("site/machine-*.html"))) == len(names)
    assert f"History of {names[0]}" in words(tmp_path / "site/index.html", "history")
    assert {entry.name for entry in tmp_path.iterdir()} == {"r.jsonl", "site"}


def test_only_our_own_page_is_replaced(tmp_path):
    path = write(tmp_path / "r.jsonl", unmeasured("skipped"))
    for _ in range(2):
        assert samebits("report", path, "--out", tmp_path)[0] == 0
    (tmp_path / "index.html").write_text("my home page")
    status, _, errors = samebits("report", path, "--out", tmp_path)
    assert status == 2 and "not a samebits report" in errors
    assert (tmp_path / "index.html").read_text() == "my home page"
    status, _, errors = samebits("report", path, "--out", path)
    assert status == 2 and "cannot write" in errors


def test_a_time_that_is_none_is_refused(tmp_path):
    path = write(tmp_path / "r.jsonl", record(env={"time": "Tuesday"}))
    status, _, errors = samebits("report", path, "--out", tmp_path / "site")
    assert status == 2 and "'Tuesday'" in errors and not (tmp_path / "site").exists()


def test_a_probes_traces_are_not_taken_for_records(tmp_path):
    write(tmp_path / "in/r.jsonl", record())
    write(tmp_path / "in/traces/run/alone.jsonl", {"custom_id": "0"})
    assert samebits("report", tmp_path / "in", "--out", tmp_path / "site").status == 0


def test_trust_must_be_earned_in_every_check_and_shape(page):
    cases = page(
        record("weekly", day=1),
        *(
            replace(one, run="tonight", env=record(day=4).env)
            for one in [
                record("varies"),
                record("varies", k=9, **VARIES),
                record("control", control=True),
                record("zeros", accurate=False),
                record("not-chosen", checks={"batch": None}),
                record("declined", checks={"batch": SKIPPED}),
                record("thin", checks={"batch": replace(SAME, trials=9, declined=5)}),
                record("good", checks={"graph": SKIPPED}),
                record("half"),
                unmeasured("skipped", "half", k=9),
                unmeasured("skipped", "absent"),
                unmeasured("error", "crashes"),
            ]
        ),
    ).cases
    assert trust_sentence(trust_table(cases)) == (
        "good gave the same bits in every check. crashes and zeros failed. Too little was tried to "
        "tell for declined, half, not-chosen and thin. No recent record for weekly. "
        "Every case of absent was skipped."
    )


def test_a_few_skipped_cases_qualify_the_claim(page):
    cases = page(record(), record(k=9), unmeasured("skipped", dtype="fp8")).cases
    [row] = trust_table(cases)
    assert row.caveats == ["1 of 3 cases skipped (out of luck)"]
    assert trust_sentence([row]) == "mine gave the same bits in all that was tried."


def test_order_and_duplicates_in_the_files_do_not_matter(page):
    records = [record(day=1, **VARIES), record(day=2), record(day=3, **VARIES)]
    for given in (records, [*reversed(records), *records]):
        assert titles(page(*given).review.changes) == ["mine began to differ"]


def test_a_later_run_of_another_suite_hides_nothing(page):
    records = [record(), model_record(day=2), record(day=3, **VARIES), model_record("fault", 4)]
    assert titles(page(*records).review.changes) == ["torch has a fault", "mine began to differ"]


def test_a_case_vanishes_once_and_leaves_the_page_after_a_month(page):
    start = [record("a"), record("b"), record("a", day=2)]
    assert titles(page(*start).review.changes) == ["b vanished"]
    assert not page(*start, record("b", day=2, machine="other")).review.changes
    assert not page(*start, record("a", day=3)).review.changes
    for day, shown in [(20, ["a", "b"]), (40, ["a"])]:
        assert [case.record.kernel for case in page(*start, record("a", day=day)).cases] == shown


FOUND = {"attention/bf16/torch": VARIES}
AGAIN = {"run": "again", "hour": 9}


@pytest.mark.parametrize(
    "rerun",
    [
        night(2, ops=["matmul"], **AGAIN),
        night(3, ops=["matmul"], **AGAIN),
        night(2, FOUND, ops=["attention"], **AGAIN),
        night(2, FOUND, ops=["matmul", "softmax", "attention"], **AGAIN),
        night(2, kernels=["portable"], **AGAIN),
        night(2, FOUND, **AGAIN)[::3],
        night(2, checks={"batch": None}, **AGAIN),
        night(
            2,
            ops=["attention"],
            checks={"batch": replace(SAME, sizes=(2,))},
            sweep={"batch": [2]},
            **AGAIN,
        ),
    ],
)
def test_a_rerun_keeps_the_nights_findings_and_adds_none(page, rerun):
    history = [*night(1), *night(2, FOUND), *rerun]
    assert (
        headline(page(*history).review)
        == "1 of 16 cases regressed. torch began to differ in attention."
    )
    assert headline(page(*history, *night(4, FOUND)).review) == "No regression in 16 cases."


def test_a_rerun_updates_the_nights_findings(page):
    rerun = night(2, {"fp32/portable": BROKEN}, ops=["attention"], **AGAIN)
    found = page(*night(1), *night(2, FOUND), *rerun)
    assert titles(found.review.changes) == ["portable breaks a claim"]
    assert titles(found.events[1].changes) == ["torch began to differ"]


@pytest.mark.parametrize(
    ("tonight", "gone"),
    [
        (night(2)[1:], 1),
        (night(1, **AGAIN)[1:], 1),
        (night(2, ops=["matmul", "softmax", "rmsnorm"]), 4),
        (night(2, kernels=["torch"]), 8),
        (night(2)[::3], 10),
    ],
)
def test_a_night_that_lost_cases_is_not_taken_for_a_rerun(page, tonight, gone):
    assert headline(page(*night(1), *tonight).review).startswith(f"{gone} of 16 cases regressed.")


def test_a_suite_that_shrank_for_good_is_soon_judged_against_itself(page):
    small = [r for day in range(2, 6) for r in night(day, ops=["matmul"], **VARIES)]
    assert not page(*night(1), *small).review.of_kind("regression")


def test_like_machines_with_runs_of_their_own_keep_to_their_own_pasts(page):
    old_torch = [record(day=day) for day in (1, 2, 3)]
    new_torch = [record(day=d, hour=5, run=f"b{d}", machine="b", **VARIES) for d in (1, 2, 3)]
    for machine in ("box", "b"):
        found = page(*old_torch, *new_torch, machine=machine)
        assert not found.review.changes and len(found.cases[0].points) == 3


def test_unlike_gpus_show_their_own_cases_and_the_whole_nights_findings(page):
    def both(day, edits=None):
        return sharded(night(day, edits), ("a", A100), ("h", H100))

    found = page(*both(1), *both(2, {"matmul/portable": BROKEN}), machine="a")
    assert {case.record.kernel for case in found.cases} == {"torch"}
    assert titles(found.review.changes) == ["portable breaks a claim"]


def test_an_emulated_record_does_not_replace_the_real_one(page):
    found = page(record("triton"), emulated_record(day=2, **VARIES))
    assert {row.kernel: row.state for row in trust_table(found.cases)} == {
        "triton": "same",
        "triton (emulated h100)": "differs",
    }
    assert not titles(found.review.changes)


def test_the_history_holds_every_kind_of_finding(page):
    rebitted = {"checks": {"batch": replace(SAME, digest="cc")}}
    slow = {"timings": timings(3e-3, 0.17), "env": {"torch": "2.13.0", "commit": "new"}}
    found = page(
        *(record("steady", day=day) for day in range(1, 8)),
        record(day=1),
        record(day=2, **rebitted),
        record(day=3, **rebitted, **slow),
        unmeasured("skipped", day=4),
        record(day=5, **rebitted, **slow),
        record(day=7, **VARIES, **slow),
    )
    assert [titles(event.changes) for event in found.events] == [
        [],
        ["mine has other output bits"],
        ["mine got slower"],
        ["mine is now skipped"],
        ["mine improved"],
        ["mine vanished"],
        ["mine began to differ"],
    ]
    assert found.events[2].environment == ["torch 2.11.0 → 2.13.0"]
    past = history_data(found)["cases"][0]
    assert [change["x"] for change in past["changes"]] == [1, 2, 3, 5, 6]
    assert past["seconds"][0] == ["decode M=1", [0.001, 0.001, 0.003, None, 0.003, None, 0.003]]
