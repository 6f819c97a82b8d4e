import html
import json
import re

import pytest
from made_records import DIFFERS, SKIPPED, model_record, record, unmeasured, write

from command_line import samebits
from samebits._tracking.dashboard import standing, timeline
from samebits._tracking.dashboard.history import read_machines

VARIES = {"checks": {"batch": DIFFERS}}


@pytest.fixture
def machines(tmp_path):
    return lambda *records: read_machines([write(tmp_path / "all.jsonl", *records)], print)


@pytest.fixture
def changes(machines):
    def latest(*records):
        found = machines(*records)
        comparisons = timeline.latest_comparisons(found[0], found)
        return [[(c.record.kernel, c.text[:20]) for c in own.changes] for own in comparisons]

    return latest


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
    loaded = re.findall(r'(?:src|href)="([^"#]+)"', page.read_text())
    assert all((page.parent / name).is_file() for name in loaded if name != "data:,")


def test_machines_get_pages_of_their_own_inside_the_folder(tmp_path):
    names = ["../up", "A B", "a-b", "index", "x" * 500]
    path = write(tmp_path / "r.jsonl", *(record(machine=n, day=d) for d, n in enumerate(names, 1)))
    assert samebits("report", path, "--out", tmp_path / "site")[0] == 0
    assert len(list(tmp_path.glob("site/machine-*.html"))) == len(names)
    assert f"History of {names[-1]}" in words(tmp_path / "site/index.html", "history")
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


def test_trust_must_be_earned_in_every_check_and_shape():
    rows = standing.trust_table(
        [
            record("varies"),
            record("varies", case="matmul/varies/bf16/k=9,n=9", **VARIES),
            record("control", control=True),
            record("zeros", accurate=False),
            record("hardly-checked", checks={"batch": None}),
            record("good", checks={"graph": SKIPPED}),
            unmeasured("skipped", "good", dtype="fp8"),
            unmeasured("skipped", "absent"),
            unmeasured("error", "crashes"),
        ]
    )
    assert {row.kernel: row.state for row in rows} == {
        "good": "same",
        "zeros": "failed",
        "crashes": "failed",
        "hardly-checked": "partial",
        "varies": "differs",
        "control": "same",
    }
    sentence = "good gave the same bits in every check. zeros and crashes failed."
    assert standing.trust_sentence(rows) == sentence


def test_order_and_duplicates_in_the_files_do_not_matter(changes):
    records = [record(day=1, **VARIES), record(day=2), record(day=3, **VARIES)]
    expected = [[("mine", "batch went from same")]]
    assert changes(*records) == changes(*reversed(records), *records) == expected


def test_a_later_run_of_another_suite_hides_nothing(changes):
    records = [record(), model_record(day=2), record(day=3, **VARIES), model_record("fault", 4)]
    assert changes(*records) == [
        [("torch", "ngram is now a fault")],
        [("mine", "batch went from same")],
    ]


def test_a_case_vanishes_once_and_leaves_the_page_after_a_month(changes, machines):
    start = [record("a"), record("b"), record("a", day=2)]
    assert changes(*start) == [[("b", "vanished from the ne")]]
    assert changes(*start, record("b", day=2, machine="other")) == [[]]
    assert changes(*start, record("a", day=3)) == [[]]
    for day, shown in [(20, ["a", "b"]), (40, ["a"])]:
        assert [r.kernel for r in machines(*start, record("a", day=day))[0].current()] == shown


def test_the_timeline_ties_changed_bits_to_the_upgrade(machines):
    upgraded = {"env": {"torch": "2.13.0", "commit": "new"}}
    [machine] = machines(
        record(day=1),
        unmeasured("error", day=2),
        record(day=3, output_digest="33", **VARIES, **upgraded),
        record(day=4, output_digest="33", **VARIES, **upgraded),
        *(record("control", day=day, control=True, output_digest=str(day)) for day in (1, 2)),
    )
    events, case = timeline.events(machine), record().case
    assert [event.eventful for event in events] == [False, True, True, False]
    assert events[1].failing == [case] and not events[1].other_bits
    assert events[2].environment == ["torch 2.11.0 → 2.13.0"]
    assert (events[2].differing, events[2].other_bits) == ([(case, "batch")], [case])
    data = json.loads(json.dumps(timeline.history_data(machine, events, [case]), allow_nan=False))
    [past] = data["cases"]
    assert [data["states"][n] for n in past["states"]] == ["same", "failed", "differs", "differs"]
    assert past["seconds"][0] == ["decode M=1", [0.001, None, 0.001, 0.001]]
