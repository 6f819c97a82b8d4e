"""A reproducible kernel can still be wrong."""

import pytest
import torch

import samebits
import specimens
from samebits._core.records.record import failed
from samebits_kernels import portable
from small import HEADS, measured, verdicts


def top_left_causal(q, k, v, mask):
    """Right for a prefill and for a decode, and wrong for several tokens after a cache."""
    causal = torch.ones_like(mask).tril() if q.shape[2] > 1 else mask
    return specimens.attention(q, k, v, causal)


def siblings_leak(q, k, v, mask):
    behind = mask.flip(-1).cumsum(-1).flip(-1) > 0
    return specimens.attention(q, k, v, behind & (mask.cumsum(-1) > 0))


def in_tf32(a, b):
    return portable.matmul(*((x.view(torch.int32) & -(2**13)).view(x.dtype) for x in (a, b)))


def wrong_from_8_rows(a, b):
    return specimens.matmul(a, b) * (1.1 if len(a) == 8 else 1)


WRONG = {
    "zeros": ("matmul", "bf16", lambda a, b: a.new_zeros(len(a), b.shape[1])),
    "dropped term": ("matmul", "bf16", lambda a, b: specimens.matmul(a[:, 1:], b[1:])),
    "one size": ("matmul", "bf16", wrong_from_8_rows),
    "silent tf32": ("matmul", "fp32", in_tf32),
    "silent bf16": ("softmax", "fp32", lambda x: specimens.softmax(x.bfloat16()).float()),
    "eps": ("rmsnorm", "bf16", lambda x, weight, eps: specimens.rmsnorm(x, weight, eps / 10)),
    "top-left mask": ("attention", "bf16", top_left_causal),
    "sibling leak": ("attention", "bf16", siblings_leak),
    "scale": ("attention", "fp16", lambda q, *rest: specimens.attention(q * 1.02, *rest)),
    "mask in the decoder": ("verify", "bf16", {"attention": top_left_causal}),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_answer_is_caught_whichever_checks_were_chosen(name):
    op, dtype, kernel = WRONG[name]
    record = measured(op, kernel, ["rerun"], dtype=dtype)
    assert verdicts(record) == {"rerun": "same"}
    assert record.accurate is False
    assert record.error > record.accuracy.bound
    assert failed(record)


def test_a_declared_precision_sets_the_bound():
    kernel = samebits.declare(precision="tf32")(lambda a, b: in_tf32(a, b))
    record = measured("matmul", kernel, ["rerun"], dtype="fp32")
    assert (record.accurate, record.accuracy.precision) == (True, "tf32")


@pytest.mark.parametrize(("gain", "accurate"), [(1, True), (1.15, False), (0.9, False)])
def test_the_noise_of_fp8_hides_no_wrong_scale(gain, accurate):
    def kernel(a, b):
        weight, scale = portable.quantize_fp8(b.T)
        return portable.matmul_fp8(a, weight.T, scale * gain)

    assert measured("matmul", kernel, ["rerun"], dtype="fp8").accurate is accurate


@pytest.mark.parametrize("declared", ["fp8", None])
def test_a_declared_precision_applies_to_attention(declared):
    def kernel(q, k, v, mask):
        k, v = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v))
        return specimens.attention(q, k, v, mask)

    kernel = samebits.declare(precision=declared)(kernel)
    assert measured("attention", kernel, ["rerun"], dtype="fp16").accurate is bool(declared)


@pytest.mark.parametrize("part", ["softmax", "log_softmax"])
def test_verify_checks_the_sampler_that_it_is_given(part):
    def outcome(kernel):
        record = measured("verify", {part: kernel}, ["batch"])
        return record.checks["batch"].verdict, record.accurate

    assert outcome(specimens.CLEAN[part]) == ("same", True)
    assert outcome(torch.rand_like) == ("differs", False)
    assert outcome(specimens.reordered_when(part, specimens.from_size(3))) == ("differs", True)


def test_nan_is_counted_and_never_written():
    record = measured("softmax", lambda x: x * torch.nan, ["batch"])
    assert (record.accurate, record.error, record.max_logit_drift) == (False, None, None)
    assert record.accuracy.nonfinite > 0
    assert record.checks["batch"].nonfinite == record.checks["batch"].compared


def test_poison_does_not_count_against_accuracy():
    record = measured("attention", specimens.with_flaw("unmasked values"), ["poison"])
    assert (verdicts(record), record.accurate) == ({"poison": "differs"}, True)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        *((op, "torch") for op in (*specimens.CLEAN, "verify")),
        *(("attention", f"torch-{name}") for name in ("eager", "math", "flash")),
    ],
)
def test_stock_kernels_are_accurate_and_never_fail(op, kernel, dtype):
    record = measured(op, kernel, ["rerun"], dtype=dtype, reruns=1)
    assert record.accurate, record
    assert not failed(record)


@pytest.mark.parametrize("keys", ["window=7", "softcap=2", "window=3,softcap=2"])
def test_windows_and_soft_capping(keys):
    shape, checks = f"{HEADS},context=20,{keys}", ["cache", "tree"]
    record = measured("attention", "portable", checks, shape=shape)
    assert (verdicts(record), record.accurate) == (dict.fromkeys(checks, "same"), True)
    ignoring = samebits.declare(serving=True)(lambda *args, **_: portable.attention(*args))
    assert measured("attention", ignoring, checks, shape=shape).accurate is False


@pytest.mark.parametrize(
    ("kernel", "verdict"), [("torch", "differs"), ("torch-rowwise", "same"), ("portable", "same")]
)
def test_fp8_with_one_scale_for_the_tensor_depends_on_the_neighbours(kernel, verdict):
    record = measured("matmul", kernel, ["neighbours"], dtype="fp8")
    assert (verdicts(record), record.accurate) == ({"neighbours": verdict}, True)
