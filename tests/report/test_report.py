import html
import re

import pytest
from msgspec.structs import replace

from command_line import samebits
from made_records import (
    A100,
    BROKEN,
    DIFFERS,
    H100,
    NIGHTLY,
    OPS,
    SAME,
    VARIES,
    WITNESS,
    emulated_record,
    model_record,
    night,
    only,
    record,
    sharded,
    timings,
    unmeasured,
    write,
)
from samebits._gate.runs import read_runs
from samebits._report.dashboard.history import read_history
from samebits._report.dashboard.page import history_data, page_of
from samebits._report.gate.public import public_text
from samebits._report.gate.summary import findings, headline


@pytest.fixture
def page(tmp_path):
    def made(*records, machine="box"):
        history = read_history(read_runs([write(tmp_path / "all.jsonl", *records)], print))
        return page_of(machine, history)

    return made


def titles(changes):
    return [finding.title for finding in findings(changes) if finding.happened != "is new"]


def words(page, section):
    inside = re.search(rf'<section id="{section}".*?</section>', page.read_text(), re.DOTALL)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", inside)).split())


def test_the_first_screen_says_what_changed_even_without_scripts(tmp_path):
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
    loaded = re.findall(r'(?:src|href)="([^"#?]+)"', page.read_text())
    assert all((page.parent / name).is_file() for name in loaded if name != "data:,")


def test_machines_get_pages_of_their_own_inside_the_folder(tmp_path):
    names = ["../up", "A B", "a-b", "index", "x" * 500]
    path = write(tmp_path / "r.jsonl", *(record(machine=n, day=d) for d, n in enumerate(names, 1)))
    assert samebits("report", path, "--out", tmp_path / "site")[0] == 0
    assert len(list(tmp_path.glob("site/machine-*.html"))) == len(names)
    assert {entry.name for entry in tmp_path.iterdir()} == {"r.jsonl", "site"}


def test_only_our_own_page_is_replaced(tmp_path):
    path = write(tmp_path / "r.jsonl", unmeasured("skipped"))
    for _ in range(2):
        assert samebits("report", path, "--out", tmp_path)[0] == 0
    (tmp_path / "index.html").write_text("my home page")
    status, _, errors = samebits("report", path, "--out", tmp_path)
    assert status == 2 and "left as it is" in errors
    assert (tmp_path / "index.html").read_text() == "my home page"
    status, _, errors = samebits("report", path, "--out", path)
    assert status == 2 and "cannot write" in errors


def contents(folder):
    return {path: path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_rebuild_deletes_all_that_it_wrote_of_a_machine_and_nothing_else(tmp_path):
    site, public = tmp_path / "site", write(tmp_path / "public.jsonl", record())
    private = write(tmp_path / "private.jsonl", *night(1, machine="unreleased", run="x"))
    assert samebits("report", public, private, "--out", site).status == 0
    theirs = {site / "machine-room-12345678.html": "mine", site / "samebits/a-12345678.js": "mine"}
    theirs[site / "copy.html"] = next(site.glob("machine-box-*")).read_text()
    older = {site / "samebits/machine-unreleased-0123abcd.js": 'const HISTORY = JSON.parse("{}");'}
    for path, text in (theirs | older).items():
        path.write_text(text)
    assert samebits("report", public, "--out", site).status == 0
    after = contents(site)
    assert theirs.items() <= after.items()
    assert not [p for p in after.keys() - theirs if "unreleased" in p.name + after[p]]

    (page := next(site.glob("machine-box-*"))).write_text("my notes")
    assert samebits("report", public, "--out", site).status == 2
    assert contents(site) == after | {page: "my notes"}


@pytest.mark.parametrize(
    "folder", ["/home/SECRET/x y", "~/SECRET", "../../SECRET", "C:\\Users\\SECRET", "/SECRET/a,b"]
)
def test_nothing_that_is_published_holds_a_local_path_or_a_kernels_output(tmp_path, folder):
    kernel, message = f"{folder}/k.py:f", f"cannot open '{folder}/lib.so'\nTraceback: SECRET"
    witness = replace(WITNESS, case=f"matmul/{kernel}/bf16/k=8,n=8", command=folder)
    model = f"model/torch/bf16/{folder}/llama,prompts=6"

    def tonight(day, **news):
        fields = {"day": day, "env": {"flags": {"table": f"{folder}/{day}.json"}}}
        yield record(kernel, **fields, **news)
        yield record("/elsewhere/k.py:f", **fields)
        yield record(f"matmul={kernel}+rmsnorm={kernel}", "verify", **fields)
        yield model_record(
            case=model, model=f"{folder}/llama", uncovered=(f"in {folder}",), **fields
        )
        yield unmeasured("error", "crash", reason=message, traceback="SECRET", **fields)
        yield unmeasured("skipped", "skip", reason=message, **fields)

    old = write(tmp_path / "old.jsonl", *tonight(1))
    news = {"checks": {"batch": replace(DIFFERS, witness=witness)}}
    new = write(tmp_path / "new.jsonl", *tonight(2, **news))
    assert samebits("report", old, new, "--out", tmp_path / "site").status == 0
    published = [f"{p.name}{text}" for p, text in contents(tmp_path / "site").items()]
    published.append(samebits("compare", old, new, "--markdown").out)
    assert not [text for text in published if "SECRET" in text and "plotly" not in text[:9]]
    page = (tmp_path / "site/index.html").read_text()
    for kept in ("samebits replay matmul/k.py:f/bf16/", "k.py:f #2", "llama,prompts=6", "lib.so"):
        assert kept in page


@pytest.mark.parametrize(
    "text", ["p/q is 1", "3 GB/s", "http://host:8000/v1/a", "org/model", "a / b", "src/k.py:f"]
)
def test_what_is_no_local_path_is_published_as_it_is(text):
    assert public_text(text) == text


@pytest.mark.parametrize(
    "text", ["in matmul//SECRET/k.py:f", "file:///SECRET", "at=//SECRET/a", r"\\SECRET\a\k.py"]
)
def test_a_path_is_found_wherever_it_starts(text):
    assert "SECRET" not in public_text(text)


def test_a_time_that_is_none_is_refused(tmp_path):
    path = write(tmp_path / "r.jsonl", record(env={"time": "Tuesday"}))
    status, _, errors = samebits("report", path, "--out", tmp_path / "site")
    assert status == 2 and "'Tuesday'" in errors and not (tmp_path / "site").exists()


def test_a_probes_traces_are_not_taken_for_records(tmp_path):
    write(tmp_path / "in/r.jsonl", record())
    write(tmp_path / "in/traces/run/alone.jsonl", {"custom_id": "0"})
    assert samebits("report", tmp_path / "in", "--out", tmp_path / "site").status == 0


def test_order_and_duplicates_in_the_files_do_not_matter(page):
    records = [record(day=1, **VARIES), record(day=2), record(day=3, **VARIES)]
    for given in (records, [*reversed(records), *records]):
        assert titles(page(*given).review.changes) == ["mine began to differ"]


def test_a_later_run_of_another_suite_hides_nothing(page):
    records = [record(), model_record(day=2), record(day=3, **VARIES), model_record("fault", 4)]
    assert titles(page(*records).review.changes) == ["torch has a fault", "mine began to differ"]


def test_a_case_vanishes_once_and_leaves_the_page_when_a_whole_run_lacks_it_again(page):
    def kernels(*later):
        return {case.record.kernel: case.absence for case in page(*start, *later).cases}

    start = night(1) + night(2, kernels=["torch"])
    assert titles(page(*start).review.changes) == ["portable vanished"]
    assert not page(*start, *night(3, kernels=["torch"])).review.changes
    assert kernels(*night(3, kernels=["torch"])) == {"torch": None}
    stopped, rerun = night(3)[::2], night(3, kernels=["torch"], **MATMUL)
    assert kernels(*stopped) == kernels(*rerun) == {"torch": None, "portable": "vanished"}


def test_a_case_that_no_later_run_selected_stays_however_old_it_is(page):
    shown = page(record("weekly", selected=None), record(day=300))
    assert [(case.record.kernel, case.absence) for case in shown.cases] == [
        *(("mine", None), ("weekly", None))
    ]


def test_a_lost_shards_cases_are_marked_and_its_machine_counts_the_runs_that_it_missed(page):
    pair = [("a", H100), ("b", H100)]
    halves = [made for day in (2, 3) for made in sharded(night(day), *pair)[::2]]
    shown = page(*sharded(night(1), *pair), *halves, machine="b")
    assert {case.absence for case in shown.cases} == {"its shard was lost"}
    assert shown.missed == ["night-2", "night-3"]


def test_an_edited_suite_on_one_fleet_is_no_news_on_another(page):
    theirs = sharded(night(1, run="theirs"), ("b", H100), ("b", H100))
    ours = [sharded(night(d, ops=OPS[d:]), ("a", A100), ("a", A100)) for d in (2, 3)]
    assert not titles(page(*theirs, *ours[0], *ours[1], machine="b").review.changes)


FOUND = {"attention/bf16/torch": VARIES}
AGAIN = {"run": "again", "hour": 9}


MATMUL, ATTENTION = ({"ops": [op], **only(op=[op])} for op in ("matmul", "attention"))
SMALL = {"checks": {"batch": replace(SAME, sizes=(2,))}, "sweep": {"batch": [2]}}


@pytest.mark.parametrize(
    "rerun",
    [
        night(2, **MATMUL, **AGAIN),
        night(9, **MATMUL, **AGAIN),
        night(2, **MATMUL, hour=9),
        night(2, FOUND, **ATTENTION, **AGAIN),
        night(2, FOUND, **ATTENTION, **AGAIN) + night(5, FOUND, **ATTENTION),
        night(2, FOUND, ops=OPS[1:], **only(op=OPS[1:]), **AGAIN),
        night(2, kernels=["portable"], **only(kernel=["portable"]), **AGAIN),
        night(2, checks={"batch": None}, **only(check=["rerun"]), **AGAIN),
        night(2, ops=["matmul"], selected=None, **SMALL, **AGAIN),
    ],
)
def test_a_rerun_keeps_the_nights_findings_and_adds_none(page, rerun):
    history = [*night(1), *night(2, FOUND), *rerun]
    assert (
        headline(page(*history).review)
        == "1 of 16 cases regressed. torch began to differ in attention."
    )
    assert headline(page(*history, *night(10, FOUND)).review) == "No regression in 16 cases."


def test_a_small_suite_neither_hides_nor_repeats_what_a_large_one_found(page):
    def both(day, edits=None):
        quick = {"run": f"quick-{day}", "hour": 9, "selected": replace(NIGHTLY, suite="quick")}
        return night(day, edits) + night(day, ops=["attention"], **quick, **SMALL)

    shown = page(*both(1), *both(2, FOUND))
    assert titles(shown.review.changes) == ["torch began to differ"]
    assert [case.state for case in shown.cases].count("differs") == 1
    assert not page(*both(1), *both(2, FOUND), *both(3, FOUND)).review.changes


@pytest.mark.parametrize("news", [VARIES, {"status": "error"}])
def test_another_suites_finding_stands_until_the_case_is_tried_as_much(page, news):
    full = night(1, {"matmul/bf16/torch": news}, selected=replace(NIGHTLY, suite="full"))
    assert len({case.state for case in page(*full, *night(300, **SMALL)).cases}) == 2
    assert {case.state for case in page(*full, *night(2)).cases} == {"same"}


def test_a_rerun_updates_the_nights_findings(page):
    rerun = night(2, {"fp32/portable": BROKEN}, **ATTENTION, **AGAIN)
    shown = page(*night(1), *night(2, FOUND), *rerun)
    assert titles(shown.review.changes) == ["portable breaks a claim"]
    assert titles(shown.events[1].changes) == ["torch began to differ"]


@pytest.mark.parametrize(
    ("tonight", "gone"),
    [
        (night(2)[1:], 1),
        (night(1, **AGAIN)[1:], 1),
        (night(2, ops=["matmul", "softmax", "rmsnorm"]), 4),
        (night(2, kernels=["torch"]), 8),
        (night(1, kernels=["torch"], ops=["matmul"], **AGAIN), 14),
    ],
)
def test_a_night_that_lost_cases_is_not_taken_for_a_rerun(page, tonight, gone):
    assert headline(page(*night(1), *tonight).review).startswith(f"{gone} of 16 cases regressed.")


def test_older_records_selected_just_what_they_hold(page):
    shown = page(*night(1, selected=None), *night(2, ops=OPS[1:], selected=None))
    assert not shown.review.of_kind("regression") and len(shown.cases) == 16


def test_a_suite_that_shrank_for_good_is_soon_judged_against_itself(page):
    small = [r for day in range(2, 6) for r in night(day, ops=["matmul"], **VARIES)]
    assert not page(*night(1), *small).review.of_kind("regression")


def test_like_machines_with_runs_of_their_own_keep_to_their_own_pasts(page):
    old_torch = [record(day=day) for day in (1, 2, 3)]
    new_torch = [record(day=d, hour=5, run=f"b{d}", machine="b", **VARIES) for d in (1, 2, 3)]
    for machine in ("box", "b"):
        shown = page(*old_torch, *new_torch, machine=machine)
        assert not shown.review.changes and len(shown.cases[0].points) == 3


def test_unlike_gpus_that_share_a_night_each_show_their_own_cases_and_findings(page):
    def both(day, edits=None):
        return sharded(night(day, edits), ("a", A100), ("h", H100))

    records = [*both(1), *both(2, {"matmul/portable": BROKEN})]
    healthy, broken = (page(*records, machine=name) for name in "ah")
    assert {case.record.kernel for case in healthy.cases} == {"torch"}
    assert not healthy.review.changes and not any(event.changes for event in healthy.events)
    assert titles(broken.review.changes) == ["portable breaks a claim"]


def test_a_finding_leaves_a_machine_when_a_like_one_takes_the_case_over(page):
    pair = [("a", H100), ("b", H100)]
    records = sharded(night(1), *pair) + sharded(night(2, {"torch": BROKEN}), *pair)
    assert titles(page(*records, machine="a").review.changes) == ["torch breaks a claim"]
    records += sharded(night(3), *pair[::-1])
    assert not titles(page(*records, machine="a").review.changes)
    assert titles(page(*records, machine="b").review.changes) == ["torch improved"]


def test_a_first_night_is_not_compared_with_an_unlike_machine(page):
    shown = page(*night(1), *night(2, machine="new", env=H100, **VARIES), machine="new")
    assert not (shown.review.old or shown.review.environment or shown.events[0].environment)


def test_an_emulated_record_does_not_replace_the_real_one(page):
    shown = page(record("triton"), emulated_record(day=2, **VARIES))
    assert {case.record.emulated: case.state for case in shown.cases} == {
        None: "same",
        "h100": "differs",
    }
    assert not titles(shown.review.changes)


def test_the_history_holds_every_kind_of_finding(page):
    rebitted = {"checks": {"batch": replace(SAME, digest="cc")}}
    slow = {"timings": timings(3e-3, 0.17), "env": {"torch": "2.13.0", "commit": "new"}}
    shown = page(
        *(record("steady", day=day) for day in range(1, 8)),
        record(day=1),
        record(day=2, **rebitted),
        record(day=3, **rebitted, **slow),
        unmeasured("skipped", day=4),
        record(day=5, **rebitted, **slow),
        record(day=7, **VARIES, **slow),
    )
    assert [titles(event.changes) for event in shown.events] == [
        [],
        ["mine has other output bits"],
        ["mine got slower"],
        ["mine is now skipped"],
        ["mine improved"],
        ["mine vanished"],
        ["mine began to differ"],
    ]
    assert shown.events[2].environment == [("torch", "2.11.0", "2.13.0")]
    past = history_data(shown)["cases"][0]
    assert [change["x"] for change in past["changes"]] == [1, 2, 3, 5, 6]
    assert past["seconds"][0] == ["decode M=1", [0.001, 0.001, 0.003, None, 0.003, None, 0.003]]
