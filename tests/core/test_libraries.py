"""Other libraries' kernels, with stand-ins for flash-attn's and FlashInfer's documented calls."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from small import SWEEP, measured, verdicts

from samebits._kernels.registry import find_kernel
from samebits._kernels.stock_attention import _faults_when_fused
from samebits._measure.case import Run, measure
from samebits._ops.layouts import LAYOUTS, arrange
from samebits._suites.case import Case
from samebits._suites.shapes import resolve_shape


def attend(q, k, v, scale, left, cap, mask=None):
    """One request's q[L, H, D] over k and v [S, Hkv, D], aligned at the bottom right."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("lhd,shd->hls", q.double(), k) * scale
    scores = cap * (scores / cap).tanh() if cap else scores
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = behind >= 0 if mask is None else mask
    mask = mask & (behind <= left) if left >= 0 else mask
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return torch.einsum("hls,shd->lhd", weights, v).to(q.dtype)


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert options.keys() == {"softmax_scale", "causal", "window_size", "softcap", "block_table"}
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (options["causal"], k.shape[1] % 256) == (True, 0)
    rest = options["softmax_scale"], options["window_size"][0], options["softcap"]
    parts = q.split(cu_seqlens_q.diff().tolist()), options["block_table"], cu_seqlens_k.diff()
    return torch.cat(
        [
            attend(own, k[pages].flatten(0, 1)[:keys], v[pages].flatten(0, 1)[:keys], *rest)
            for own, pages, keys in zip(*parts, strict=True)
        ]
    )


def with_kvcache(q, k_cache, v_cache, *, cache_seqlens, **options):
    starts = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
    keys = torch.nn.functional.pad(cache_seqlens.cumsum(0), (1, 0)).int()
    return varlen(q.flatten(0, 1), k_cache, v_cache, starts, keys, 0, 0, **options).view(q.shape)


class Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout):
        assert kv_layout == "NHD"

    def plan(
        self, qo_indptr, indptr, indices, last_page_len, heads, kv_heads, dim, page, **options
    ):
        assert {x.dtype for x in (qo_indptr, indptr, indices, last_page_len)} == {torch.int32}
        assert options["causal"] == (options["custom_mask"] is None)
        self.queries, self.options = qo_indptr.diff(), options
        self.pages = indices.split(indptr.diff().tolist())
        self.keys = (indptr.diff() - 1) * page + last_page_len

    def run(self, q, paged_kv_cache):
        rest = [self.options[key] for key in ("sm_scale", "window_left", "logits_soft_cap")]
        custom, results = self.options["custom_mask"], []
        for own, pages, keys in zip(
            q.split(self.queries.tolist()), self.pages, self.keys, strict=True
        ):
            k, v = (x[pages].flatten(0, 1)[:keys] for x in paged_kv_cache)
            mask = None
            if custom is not None:
                mask, custom = (
                    custom[: len(own) * keys].view(len(own), -1),
                    custom[len(own) * keys :],
                )
            results.append(attend(own, k, v, *rest, mask))
        return torch.cat(results)


STAND_INS = {
    "flash-attn": SimpleNamespace(
        flash_attn_varlen_func=varlen, flash_attn_with_kvcache=with_kvcache
    ),
    "flashinfer": SimpleNamespace(BatchPrefillWithPagedKVCacheWrapper=Wrapper),
}


@pytest.mark.parametrize("extra", ["", ",window=6,softcap=3"])
@pytest.mark.parametrize("name", STAND_INS)
def test_the_adapters_compute_attention(name, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, name.replace("-", "_"), STAND_INS[name])
    kernel = replace(find_kernel("attention", name, "bf16"), devices=("cpu",))
    shape = resolve_shape("attention", f"heads=2,kv_heads=1,head_dim=64,context=20{extra}")
    case = Case("attention", name, "bf16", shape, ("tree",), SWEEP)
    record = measure(case, kernel, Run(torch.device("cpu"), None))
    assert record.accurate, record
    assert (verdicts(record)["tree"] == "skipped") == (name == "flash-attn")


@pytest.mark.parametrize("name", STAND_INS)
def test_an_absent_library_gives_a_reason(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name.replace("-", "_"), None)
    reason = find_kernel("attention", name, "bf16").unavailable(torch.device("cuda"))
    assert reason == f"{name} is not installed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "kernel"), [("rmsnorm", "torch-compile"), ("attention", "torch-flex")]
)
def test_compiled_kernels(op, kernel):
    record = measured(op, kernel, ["batch"], batch=(1, 2), sizes=(1,), lengths=(5,))
    assert verdicts(record)["batch"] != "skipped"
    assert record.accurate


@pytest.mark.parametrize(("length", "also"), [(5, set()), (1, {"transposed"})])
def test_layouts_that_would_end_a_cuda_context_are_known(length, also):
    q = torch.zeros(2, 4, length, 64, dtype=torch.bfloat16)
    faulting = {name for name in LAYOUTS if _faults_when_fused(arrange(q, "q", f"q:{name}"))}
    assert faulting == {"offset", "odd", *also}
    assert not _faults_when_fused(q)
