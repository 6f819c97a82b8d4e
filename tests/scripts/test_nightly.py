import json
import sys

import pytest
from msgspec.structs import replace
from tiny_project import break_invariance, make_project, python

from made_records import DIFFERS, H100, NIGHTLY, ROOT, record, run, unmeasured, write
from samebits._core.records.files import read_records


def publish(folder, night):
    script = [sys.executable, ROOT / "scripts/nightly"]
    return run(*script, "publish", "--dir", folder, "--run-id", night, check=False)


def shard(folder, night, name, *records):
    index, count = map(int, name.split("-of-"))
    selected = replace(NIGHTLY, shard=(index, count), cases=count * len(records))
    path = folder / "incoming" / night / f"shard-{name}.jsonl"
    return write(path, *(replace(made, selected=selected) for made in records))


def test_a_bad_night_is_archived_and_published_all_the_same(tmp_path):
    killed = shard(tmp_path, "night-1", "1-of-4", record("a"))
    killed.write_bytes(killed.read_bytes() + b'{"format":1,"ca')
    damaged = shard(tmp_path, "night-1", "2-of-4", unmeasured("error", "b"))
    damaged.write_bytes(damaged.read_bytes() + b"rubbish\n")
    shard(tmp_path, "night-1", "3-of-4", record("c"))
    done = publish(tmp_path, "night-1")
    assert done.returncode == 1
    for text in ("shard 4/4", "damaged", "1 case failed", "b crashes"):
        assert text in (tmp_path / "site/summary.md").read_text()
    archived = read_records(tmp_path / "archive/records/night-1.jsonl", pytest.fail)
    assert [made.kernel for made in archived] == ["a", "b", "c"]
    assert (tmp_path / "site/index.html").exists()


def test_the_baseline_is_the_night_before_whatever_its_name_even_on_a_second_attempt(tmp_path):
    varies = {"checks": {"batch": DIFFERS}}
    write(tmp_path / "archive/records/night-9.jsonl", record(day=9, **varies))
    write(tmp_path / "archive/records/night-10.jsonl", record(day=10))
    shard(tmp_path, "night-11", "1-of-1", record(day=11, **varies))
    for _ in range(2):
        done = publish(tmp_path, "night-11")
        assert done.returncode == 1 and "Old: `night-10 " in done.stdout


def test_a_machines_first_night_is_published_and_passes(tmp_path):
    write(tmp_path / "archive/records/night-1.jsonl", record())
    shard(tmp_path, "night-2", "1-of-1", record(day=2, machine="new", env=H100))
    done = publish(tmp_path, "night-2")
    assert done.returncode == 0 and "ran only on other hardware before" in done.stdout
    assert list(tmp_path.glob("site/machine-new-*.html"))


def test_a_night_without_records_fails_and_is_no_baseline(tmp_path):
    write(tmp_path / "archive/records/night-1.jsonl", record())
    done = publish(tmp_path, "night-2")
    assert done.returncode == 1 and "Nothing was measured" in done.stdout
    assert [path.name for path in tmp_path.glob("archive/records/*")] == ["night-1.jsonl"]
    assert publish(tmp_path, "../elsewhere").returncode == 2


@pytest.mark.slow
def test_two_nights_from_fresh_clones_as_the_workflow_runs_them(tmp_path):
    origin = tmp_path / "origin"
    environment = make_project(origin)

    def night(name):
        clone = tmp_path / name
        run("git", "clone", "--quiet", origin, clone)

        def nightly(*arguments):
            return python(clone, environment, "scripts/nightly", *arguments, check=False)

        suite = ("--suite", "benchmarks/suite.toml", "--run-id", name)
        statuses = sorted(nightly("measure", part, *suite).returncode for part in ("1/2", "2/2"))
        python(clone, environment, "scripts/nightly", "asv")
        run("scripts/nightly-archive", "open", cwd=clone)
        published = nightly("publish", "--run-id", name)
        run("scripts/nightly-archive", "save", cwd=clone)
        return statuses, published, clone / "nightly/site"

    statuses, published, site = night("one")
    assert (statuses, published.returncode) == ([0, 0], 0), published
    assert "Nothing to compare with yet" in (site / "summary.md").read_text()

    break_invariance(origin)
    statuses, published, site = night("two")
    assert (statuses, published.returncode) == ([0, 1], 1), published
    for name in ("summary.md", "index.html"):
        assert "batch went from same to differs" in (site / name).read_text()
    regressions = json.loads((site / "asv/regressions.json").read_text())["regressions"]
    assert any("differing_checks('rmsnorm/portable/" in name for name, *_ in regressions)
    archived = run("git", "ls-tree", "--name-only", "nightly-records:records", cwd=origin)
    assert archived.stdout.split() == ["one.jsonl", "two.jsonl"]
