import json

import pytest
from tiny_project import break_invariance, make_project, python

pytestmark = pytest.mark.slow


def test_benchmarks_are_grouped_saved_and_compared_and_a_broken_claim_fails(tmp_path):
    environment = make_project(tmp_path)

    def bench(*arguments, check=True):
        arguments = ("-m", "pytest", "benchmarks", "--benchmark-max-time=0.01", *arguments)
        return python(tmp_path, environment, *arguments, check=check)

    bench("--benchmark-autosave")
    [path] = tmp_path.glob(".benchmarks/*/0001_*.json")
    saved = json.loads(path.read_text())
    assert saved["machine_info"]["gpu"] is None and saved["machine_info"]["samebits"]["torch"]
    decode = [b for b in saved["benchmarks"] if b["group"] == "rmsnorm fp32 width=64: decode M=1"]
    assert [b["param"].split("/")[1] for b in decode] == ["torch", "portable"]
    assert decode[1]["extra_info"]["verdicts"] == {"rerun": "same", "batch": "same"}
    assert "max_logit_drift" in decode[1]["extra_info"]

    break_invariance(tmp_path)
    done = bench("--benchmark-compare", "-k", "decode", check=False)
    assert done.returncode == 1 and "1 failed, 1 passed, 4 deselected" in done.stdout
    assert "batch differs: row 0 changes when M goes from 3 to 4" in done.stdout
    assert "(NOW)" in done.stdout and "(0001" in done.stdout
    assert "machine_info is different" not in done.stdout + done.stderr
