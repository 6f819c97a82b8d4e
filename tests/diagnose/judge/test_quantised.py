"""Two engines that share lossy weights."""

import copy

import pytest
import torch
from test_sampling import decoded

from command_line import samebits
from diagnose_testing import write
from samebits._diagnose.judge import faults


def rounded(x, bits):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return (x / scale).round() * scale


@pytest.fixture(scope="module")
def engines(fp32):
    """Both have 5-bit weights. The second also rounds its activations to 8 bits."""
    plain = copy.copy(fp32)
    plain.model = copy.deepcopy(fp32.model)
    for layer in plain.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight.data, 5)
    other = copy.deepcopy(plain.model)
    for layer in other.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0], 8),))
    plain.texts, plain.logits = plain.decode([text.prompt for text in fp32.texts])
    return plain, other


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (faults.unbroken, "rounding"),
        (faults.rejected_token_kept, "fault"),
        (faults.position_off_by_one, "fault"),
    ],
)
def test_one_trace_is_judged_against_the_other(engines, tmp_path, fault, verdict):
    plain, other = engines
    a = write(tmp_path / "a", plain.lines())
    b = write(tmp_path / "b", plain.lines([fault(other, text) for text in plain.texts]))
    result = plain.diagnose(a, b, "--quantised", "--json", dtype="fp16").json
    assert result["verdict"] == verdict, result["summary"]
    if verdict == "rounding":
        assert "a fault that both sides share" in result["could_have_missed"]
        unaware = plain.diagnose(a, b, dtype="fp16")
        assert unaware.status == 1 and "--quantised" in unaware.out


def test_a_wrong_acceptance_on_one_side(engines, tmp_path):
    plain, _ = engines
    lines = plain.lines()
    lines[0]["token_ids"][20] = int(plain.logits[0][20].argmin())
    lines[0]["top_logprobs"][20][lines[0]["token_ids"][20]] = float(
        plain.logits[0][20].log_softmax(0).min()
    )
    a, b = write(tmp_path / "a", plain.lines()), write(tmp_path / "b", lines)
    result = plain.diagnose(a, b, "--quantised", dtype="fp16")
    assert result.status == 1 and "wrong acceptance" in result.words


@pytest.mark.parametrize("settings", [{"temperature": 1.0}, {"repetition_penalty": 1.5}])
def test_an_unstated_sampler_on_one_side_is_no_wrong_acceptance(engines, tmp_path, settings):
    plain, _ = engines
    other = plain.lines(*decoded(plain, {"temperature": 0} | settings))
    a, b = write(tmp_path / "a", plain.lines()), write(tmp_path / "b", other)
    result = plain.diagnose(a, b, "--quantised", dtype="fp16")
    assert result.status == 3 and "B passed over a token" in result.words


def test_it_needs_two_traces():
    result = samebits("diagnose", "a", "--quantised")
    assert result.status == 2 and "give two" in result.err
