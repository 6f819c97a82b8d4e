import pytest

from command_line import samebits
from diagnose_testing import write
from samebits._diagnose.judge import faults

pytestmark = pytest.mark.gpu


def test_traces_from_a_cpu_are_judged_on_a_gpu(fp32, tmp_path):
    honest = write(tmp_path / "honest", fp32.lines())
    broken = write(tmp_path / "broken", fp32.broken(faults.wrong_scale))
    options = "--model", fp32.folder, "--dtype", "fp32", "--device", "cuda", "--json"
    result = samebits("diagnose", honest, broken, *options).json
    assert [trace["verdict"] for trace in result["traces"]] == ["rounding", "fault"]


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_no_honest_path_is_accused_on_a_gpu(fp32, dtype):
    result = samebits("calibrate", fp32.folder, "--dtype", dtype, "--device", "cuda", "--json")
    verdicts = {
        outcome["name"]: outcome["verdicts"]["logits"] for outcome in result.json["outcomes"]
    }
    assert result.status == 0 and verdicts["rejected token kept"] == "fault"
