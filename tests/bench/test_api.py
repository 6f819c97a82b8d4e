"""samebits.check and samebits.assert_same_bits, and kernels that misbehave."""

import subprocess
import sys

import pytest
import torch

import samebits
import specimens
from samebits._core.flags import current_flags
from small import measured

TINY = {"shape": {"k": 32, "n": 4}, "device": "cpu"}


def test_check_sweeps_every_size_and_times():
    flawed = specimens.reordered_when("matmul", lambda a, _: len(a) == 53)
    record = samebits.check("matmul", flawed, dtype=torch.bfloat16, checks=["batch"], **TINY)
    batch = record.checks["batch"]
    assert (record.dtype, record.accurate, batch.verdict) == ("bf16", True, "differs")
    assert set(batch.sizes) >= {*range(2, 65), 127, 128, 129, 256, 511, 512, 513}
    assert batch.witness.text == "row 0 changes when M goes from 52 to 53"
    assert record.timings


def test_assert_same_bits():
    assert samebits.assert_same_bits("matmul", specimens.matmul, checks="batch", **TINY).accurate
    flawed = specimens.reordered_when("matmul", specimens.from_size(4))
    with pytest.raises(
        AssertionError, match="batch differs: row 0 changes when M goes from 3 to 4"
    ):
        samebits.assert_same_bits("matmul", flawed, checks=["batch"], **TINY)
    with pytest.raises(AssertionError, match="wrong answer"):
        samebits.assert_same_bits("matmul", lambda a, b: 0 * (a @ b), checks=["rerun"], **TINY)
    with pytest.raises(AssertionError, match="process was skipped: the kernel has no importable"):
        samebits.assert_same_bits("matmul", flawed, checks=["process"], **TINY)


@pytest.mark.parametrize(
    ("op", "options", "cause"),
    [
        ("matmull", {}, "Did you mean 'matmul'"),
        ("matmul", {"dtype": "int8"}, "unknown dtype"),
        ("matmul", {"checks": ["cache"]}, "unknown matmul check 'cache'"),
        ("matmul", {"checks": []}, "checks is empty"),
        ("matmul", {"shape": {"k": 0, "n": 1}}, "positive whole number"),
        ("matmul", {"shape": {"k": 10**7, "n": 10**7}}, r"estimated [\d,.]+ GiB"),
        ("matmul", {"device": "tpu"}, "unknown device"),
        ("softmax", {"dtype": "fp8"}, "fp8 is for matmul"),
        ("verify", {}, "a set of kernels"),
    ],
)
def test_bad_arguments(op, options, cause):
    with pytest.raises(ValueError, match=cause):
        samebits.check(op, specimens.matmul, **options)


def raising(error):
    def kernel(*_):
        raise error

    return kernel


def writes_through_a_pointer(index):
    def kernel(*args):
        out = specimens.matmul(*args)
        args[index].view(torch.int16).numpy()[0, 0] += 1
        return out

    return kernel


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (raising(ZeroDivisionError("oops")), "raised ZeroDivisionError: oops"),
        (raising(torch.OutOfMemoryError("full")), "OutOfMemoryError"),
        (raising(SystemExit(0)), "SystemExit"),
        (lambda a, b: torch.empty(2**50), "allocate"),
        (lambda a, b: (a @ b).T, "wrong shape"),
        (lambda a, b: (a @ b).float(), "wrong dtype"),
        (lambda a, b: None, "returned NoneType"),
        (lambda a, b: a.mul_(2) @ b / 2, "altered its inputs"),
        (writes_through_a_pointer(0), "altered its inputs"),
        (writes_through_a_pointer(1), "altered its inputs"),
    ],
)
def test_a_misbehaving_kernel_gives_an_error_record_and_spoils_nothing(kernel, cause):
    before = measured("matmul", specimens.matmul, ["rerun"])
    record = measured("matmul", kernel, ["rerun"])
    assert record.status == "error"
    assert cause in record.reason
    assert measured("matmul", specimens.matmul, ["rerun"]).output_digest == before.output_digest


def test_declined_calls_are_reported():
    def kernel(a, b):
        if not a.is_contiguous():
            raise NotImplementedError("contiguous only")
        return specimens.matmul(a, b)

    result = measured("matmul", kernel, ["layout"]).checks["layout"]
    assert "declined" in result.reason
    assert "contiguous only" in result.reason


def test_global_flags_are_restored():
    def meddling(a, b):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.set_num_threads(3)
        return specimens.matmul(a, b)

    before = current_flags()
    assert measured("matmul", meddling, ["threads"]).status == "ok"
    assert current_flags() == before


@pytest.mark.parametrize(
    ("imports", "absent"), [("samebits._cli", "torch"), ("samebits_kernels.portable", "samebits")]
)
def test_layers_stay_apart(imports, absent):
    code = f"import sys; sys.path[:0] = {sys.path}; import {imports}; print(*sys.modules)"
    assert absent not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
