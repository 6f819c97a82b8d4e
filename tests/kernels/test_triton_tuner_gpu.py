"""The tuner on real kernels, from the sweep to a table that the kernels then follow."""

from functools import partial

import pytest
import torch
from paged_requests import make_pool, pack, span

from samebits_kernels import triton as kernels
from samebits_kernels.triton import _attention, _matmul, _table
from samebits_kernels.triton._tuning import attention, matmul
from samebits_kernels.triton._tuning.probes import cancelling_product
from samebits_kernels.triton._tuning.search import gpu_timer, tune_into
from triton_testing import (
    DEVICE,
    EMULATED,
    NEEDS_COMPILING,
    RUNS_KERNELS,
    assert_same_bits,
    forget_tuning_tables,
    gpu_only,
    require_fp8,
    this_gpu,
)

pytestmark = [RUNS_KERNELS, NEEDS_COMPILING]
BF16 = torch.bfloat16


@pytest.fixture
def tune(tmp_path, monkeypatch):
    """Tunes one problem into a table that is installed for the length of the test."""

    def untimed(run):
        run()
        return 1.0

    def tune_one(make_problem):
        path = tmp_path / _table.file_name(this_gpu().name)
        timer, threads = (untimed, 1) if EMULATED else (gpu_timer, 4)
        assert tune_into(path, [make_problem], timer, threads=threads) == 0
        forget_tuning_tables()
        (choices,) = _table.read(path).values()
        return choices

    monkeypatch.setenv(_table.DIRECTORY_VARIABLE, str(tmp_path))
    yield tune_one
    forget_tuning_tables()


@pytest.mark.parametrize(
    "dtype", [BF16, pytest.param(torch.float8_e4m3fn, marks=gpu_only)], ids=str
)
def test_tuning_a_matmul(tune, monkeypatch, capsys, dtype):
    monkeypatch.setattr(matmul, "TILES", ((16, 64, 256, 4, 3),))
    if dtype != BF16:
        require_fp8()
    if EMULATED:
        monkeypatch.setattr(matmul, "PROBE_ROWS", 3)
    choices = tune(partial(matmul.MatmulProblem, 48, 1024, dtype, DEVICE, sizes=(1, 16)))
    report = capsys.readouterr().out
    assert "groups by bits" in report and "wrong" not in report and "disagreed" not in report

    a, b = cancelling_product(20, 48, 1024, BF16, DEVICE)
    multiply = partial(kernels.matmul, b=b)
    if dtype != BF16:
        weight, scale = kernels.quantize_fp8(b.T)
        b, multiply = weight.T, partial(kernels.matmul_fp8, b=weight.T, b_scale=scale)
    assert [_matmul.choose_config(a[:m], b) for m in (1, 20)] == [c.config for c in choices]
    assert_same_bits(multiply(a[-1:]), multiply(a)[-1:])


def test_tuning_attention(tune, monkeypatch, capsys):
    monkeypatch.setattr(attention, "ORDERS", ((512, 64),))
    monkeypatch.setattr(attention, "TILES", ((64, 4, 2),))
    if EMULATED:
        monkeypatch.setattr(attention, "PROBE_QUERIES", 10)
        monkeypatch.setattr(attention, "PROBE_CONTEXT", 516)
    batches = {1: [(2, 300)], 64: [(1, 70)]}
    choices = tune(partial(attention.AttentionProblem, 3, 1, 32, BF16, DEVICE, batches))
    assert "; groups by bits: 2\n" in capsys.readouterr().out  # and none was rejected

    pool = make_pool(600, 3, 1, 32, BF16, cancelling=True)
    decode, chunk = (pack(pool, [span(600, queries)]) for queries in (1, 20))
    assert_same_bits(kernels.attention(*decode), kernels.attention(*chunk)[-1:])
    assert_same_bits(kernels.attention(*chunk), _attention.attend(*chunk, choices[1].config, False))
