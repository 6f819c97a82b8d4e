"""Other libraries' kernels, with stand-ins for flash-attn's and FlashInfer's documented calls."""

import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from command_line import samebits
from samebits._bench.adapters.compiled import _ONE_TEMPLATE
from samebits._bench.adapters.registry import find_kernel
from samebits._bench.adapters.stock_attention import _faults_when_fused
from samebits._bench.harness.case import Run, measure
from samebits._bench.ops.variations import LAYOUTS, arrange
from samebits._core.suites.case import Case
from samebits._core.suites.shapes import resolve_shape
from small import SWEEP, measured, verdicts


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


def paged(q, k, v, starts, table, lengths, *, softmax_scale, causal, softcap, window_size=(-1, -1)):
    assert causal and starts.dtype == table.dtype == lengths.dtype == torch.int32
    rest = softmax_scale, window_size[0], softcap
    return torch.cat(
        [
            attend(own, k[pages].flatten(0, 1)[:keys], v[pages].flatten(0, 1)[:keys], *rest)
            for own, pages, keys in zip(
                q.split(starts.diff().tolist()), table, lengths, strict=True
            )
        ]
    )


def varlen_2(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, **rest):
    assert k.shape[1] % 256 == 0
    return paged(q, k, v, cu_seqlens_q, block_table, cu_seqlens_k.diff(), **rest)


def with_kvcache_2(q, k, v, *, cache_seqlens, block_table, **rest):
    starts = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
    return paged(q.flatten(0, 1), k, v, starts, block_table, cache_seqlens, **rest).view(q.shape)


def with_kvcache_3(q, k, v, *, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, **rest):
    return paged(q, k, v, cu_seqlens_q, page_table, cache_seqlens, **rest)


def varlen_4(
    q, k, v, *, cu_seqlens_q, max_seqlen_q, max_seqlen_k, seqused_k, page_table, num_splits, **rest
):
    assert num_splits == 0  # its own choice; the default of 1 never splits
    return paged(q, k, v, cu_seqlens_q, page_table, seqused_k, **rest), None


class BatchInvariantUnsupportedError(ValueError):
    pass


class Wrapper:
    def __init__(self, float_workspace_buffer, kv_layout, *, batch_invariant=False):
        assert kv_layout == "NHD"
        self.batch_invariant = batch_invariant

    def plan(
        self, qo_indptr, indptr, indices, last_page_len, heads, kv_heads, dim, page, **options
    ):
        assert {x.dtype for x in (qo_indptr, indptr, indices, last_page_len)} == {torch.int32}
        assert options["causal"] == (options["custom_mask"] is None)
        if self.batch_invariant and options["logits_soft_cap"]:
            raise BatchInvariantUnsupportedError("no soft cap")
        self.queries, self.options = qo_indptr.diff(), options
        self.pages = indices.split(indptr.diff().tolist())
        self.keys = (indptr.diff() - 1) * page + last_page_len

    def run(self, q, paged_kv_cache):
        assert len({x.stride() for x in paged_kv_cache}) == 1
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


MODULES = {
    "flash_attn": {"flash_attn_varlen_func": varlen_2, "flash_attn_with_kvcache": with_kvcache_2},
    "flash_attn_interface": {"flash_attn_with_kvcache": with_kvcache_3},
    "flash_attn.cute": {"flash_attn_varlen_func": varlen_4},
    "flashinfer": {"BatchPrefillWithPagedKVCacheWrapper": Wrapper},
    "flashinfer.batch_invariant": {
        "BatchInvariantUnsupportedError": BatchInvariantUnsupportedError
    },
}
NAMES = ["flash-attn", "flash-attn-3", "flash-attn-4", "flashinfer", "flashinfer-invariant"]


@pytest.fixture
def libraries(monkeypatch):
    for module, contents in MODULES.items():
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**contents))


def measured_on_cpu(name, check, extra=""):
    kernel = replace(find_kernel("attention", name, "bf16"), devices=("cpu",))
    shape = resolve_shape("attention", f"heads=2,kv_heads=1,head_dim=64,context=20{extra}")
    case = Case("attention", name, "bf16", shape, (check,), SWEEP)
    return measure(case, kernel, Run(torch.device("cpu"), None))


def reason_for(name):
    return find_kernel("attention", name, "bf16").unavailable(torch.device("cuda"))


@pytest.mark.parametrize("extra", ["", ",window=6,softcap=3"])
@pytest.mark.parametrize("name", NAMES)
def test_the_adapters_compute_attention(name, extra, libraries):
    record = measured_on_cpu(name, "tree", extra)
    if extra and name == "flashinfer-invariant":
        assert (record.status, "soft cap" in record.causes[0].detail) == ("skipped", True)
        return
    assert record.accurate, record
    assert (verdicts(record)["tree"] == "skipped") == name.startswith("flash-attn")


def test_flashinfer_is_spared_unequal_strides(libraries):
    record = measured_on_cpu("flashinfer", "layout")
    assert record.status == "ok", record.reason
    assert record.checks["layout"].declined


@pytest.mark.parametrize("name", NAMES)
def test_an_absent_library_gives_a_reason(name, monkeypatch):
    for module in MODULES:
        monkeypatch.setitem(sys.modules, module, None)
    assert re.search("is not installed: (pip install|build it)", reason_for(name))


def test_flash_attn_4_is_not_taken_for_2(libraries, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())  # 4 has no __init__.py
    assert [bool(reason_for(name)) for name in NAMES[:3]] == [True, False, False]


def test_flash_attn_2_is_not_taken_for_4(libraries, monkeypatch):
    early = SimpleNamespace(flash_attn_varlen_func=lambda q, k, v, page_table=None: None)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", early)
    assert reason_for("flash-attn") is None
    assert reason_for("flash-attn-4").startswith("flash-attn-4 is not installed")


def test_a_library_that_breaks_on_import_is_listed(tmp_path, monkeypatch):
    (tmp_path / "flashinfer.py").write_text("raise AttributeError('no ThrMma')")
    (tmp_path / "flashinfer_python-9.dist-info").mkdir()
    (tmp_path / "flashinfer_python-9.dist-info/METADATA").write_text("Version: 9")
    monkeypatch.syspath_prepend(tmp_path)
    ran = samebits("list")
    assert ran.status == 0
    assert "flashinfer-python 9 cannot be used: AttributeError: no ThrMma" in ran.words
    assert "flash-attn-4 is not installed: pip install --pre flash-attn-4" in ran.words


def test_flex_takes_one_template_at_every_batch_size():
    """Asks Inductor itself, for one request of 33 tokens at Llama's heads."""
    from torch._inductor.kernel.flex.flex_decoding import _use_flex_decoding
    from torch._inductor.virtualized import V

    shapes = [1, 32, 33, 128], [1, 1, 1, 1], [1, 8, 33, 128]
    tensors = [SimpleNamespace(get_size=shape.copy) for shape in shapes]
    sizes = SimpleNamespace(evaluate_expr=bool, guard_or_false=bool)
    with V.set_graph_handler(SimpleNamespace(sizevars=sizes)):
        chosen = [_use_flex_decoding(*tensors, options, True) for options in ({}, _ONE_TEMPLATE)]
    assert chosen == [True, False]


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
