"""Calls SGLang's Triton kernels as it does, by default and with deterministic inference."""

from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.engines.engine import (
    DRAFTS_UNKNOWN,
    Engine,
    gpu,
    packed,
    require_dense,
    stand_in,
)
from samebits._bench.adapters.kernel import Function
from samebits._bench.adapters.libraries import cumulative
from samebits._core.drafts import visibility
from samebits._core.errors import Unsupported
from samebits_kernels import PagedBatch

_OPS = "kernels.ops.attention"
_INVARIANT = "srt.batch_invariant_ops.batch_invariant_ops"
_NOT_RUN = f"kernels kernels.ops {_OPS} kernels.fused_op srt.layers.deep_gemm_wrapper"
_OTHER_HARDWARE = ("is_hip", "is_npu", "is_gfx95_supported", "use_gfx115_kernels")
_LAST_CHUNK = "SGLang prefills a last chunk of one token, which a call cannot tell from decoding"
_KV_SPLITS = 8  # the default of --triton-attention-num-kv-splits
_CONTEXT = 32768  # of the model. The deterministic mode makes room for all its splits.


def _prepare(invariant: bool) -> None:
    import triton

    stand_in("sglang", *(f"sglang.{name}" for name in _NOT_RUN.split()))
    stand_in(
        *(f"sglang.srt.utils{part}" for part in ("", ".common", ".device")),
        **dict.fromkeys(_OTHER_HARDWARE, lambda: False),
        get_device_core_count=lambda *_: gpu().multi_processor_count,
        device_context=nullcontext,
        torch_release=tuple(map(int, torch.__version__.split(".")[:2])),
        cdiv=triton.cdiv,
        next_power_of_2=triton.next_power_of_2,
    )
    stand_in("sglang.kernels.jit.utils", is_arch_support_pdl=lambda: gpu().major >= 9)
    stand_in("sglang.srt.batch_invariant_ops", is_batch_invariant_mode_enabled=lambda: invariant)
    stand_in("sglang.srt.layers.deep_gemm_wrapper.configurer", ENABLE_JIT_DEEPGEMM=False)
    stand_in(
        "sglang.srt.model_executor.cuda_graph_config",
        Phase=SimpleNamespace(PREFILL=None),
        Backend=SimpleNamespace(TC_PIECEWISE=None),
        check_cuda_graph_backend=lambda *_: False,
    )
    cuda = import_module("sglang.kernels.arch._cuda")
    vars(import_module("sglang.kernels.arch"))["_DEVICE_ARCH"] = cuda.CudaArch()


def _plan_attention(
    sglang: Engine, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **how: Any
) -> Function:
    """Launch the decodes and the prefills separately, since SGLang never mixes the two."""
    require_dense(q, k, v)
    if how["window"] == 1 or (how["window"] and batch.parents is not None):
        raise Unsupported("samebits does not give SGLang a window of 1, or one on a tree")
    page, new = torch.arange(k.shape[1], device=q.device), batch.query_start.diff()
    slots = (batch.block_table[..., None] * len(page) + page).flatten(1)
    decodes, steps = (new == 1) & (batch.parents is None), []
    for plan, chosen in ((_plan_decode, decodes), (_plan_extend, (new > 0) & ~decodes)):
        if chosen.any():
            rows = chosen.repeat_interleave(new).nonzero()[:, 0]
            requests = slots[chosen], batch.kv_len[chosen], new[chosen]
            parents = None if batch.parents is None else batch.parents[rows]
            steps.append((rows, plan(sglang, q, k, *requests, parents=parents, **how)))

    def attend(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        out, k, v = q.new_empty(q.shape), k.flatten(0, 1), v.flatten(0, 1)
        for rows, step in steps:
            queries, result = (q, out) if len(steps) == 1 else (q[rows], out[rows])
            step(queries, k, v, result)
            if result is not out:
                out[rows] = result
        return out

    return attend


def _entries(slots: Tensor, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    """Return `kv_indptr` and `kv_indices` for each request's entries from `start` to `stop`."""
    places = torch.arange(slots.shape[1], device=slots.device)
    return cumulative(stop - start), slots[(places >= start[:, None]) & (places < stop[:, None])]


def _plan_decode(
    sglang: Engine, q: Tensor, k: Tensor, slots: Tensor, kv_len: Tensor, _: Tensor, **how: Any
) -> Function:
    size, (heads, dim) = len(kv_len), q.shape[1:]
    if sglang.invariant:
        tile = sglang.get("srt.environ:envs").SGLANG_TRITON_DECODE_SPLIT_TILE_SIZE.get()
        splits, most = -(-kv_len // tile), -(-max(_CONTEXT, slots.shape[1]) // tile)
    else:
        splits, most = torch.empty_like(kv_len), _KV_SPLITS
        sizes = size, 1, heads, k.shape[2], most, gpu().multi_processor_count
        choose = sglang.get(f"{_OPS}.metadata:get_num_kv_splits_triton")[(1,)]
        choose(splits, kv_len, *sizes, MAX_NUM_SEQ=max(256, 1 << (size - 1).bit_length()))
    keys = _entries(slots, (kv_len - (how["window"] or kv_len)).clamp(min=0), kv_len)
    scratch = [q.new_empty(size, heads, most, *rest, dtype=torch.float32) for rest in ([dim], [])]
    options = {"logit_cap": how["softcap"] or 0.0, "use_pdl": gpu().major >= 9}
    options |= {"stop_at_request_splits": True} if sglang.invariant else {}
    decode = partial(sglang.get(f"{_OPS}.decode_attention:decode_attention_fwd"), **options)
    return lambda *qkvo: decode(*qkvo, *keys, *scratch, splits, most, how["scale"], 1.0, 1.0)


def _plan_extend(
    sglang: Engine, q: Tensor, k: Tensor, slots: Tensor, kv_len: Tensor, new: Tensor, **how: Any
) -> Function:
    prefix, reach, longest = kv_len - new, (how["window"] or 0) - 1, int(new.max())
    start = (prefix - (reach if reach > 0 else prefix)).clamp(min=0)
    past, (starts, fresh) = _entries(slots, start, prefix), _entries(slots, prefix, kv_len)
    options = {"sm_scale": how["scale"], "logit_cap": how["softcap"] or 0.0, "is_causal": True}
    options |= {"sliding_window_size": reach, "max_len_extend": longest, "custom_mask": None}
    options["mask_indptr"] = cumulative(new * kv_len).long()
    if how["parents"] is not None:
        trees = zip(how["parents"].split(new.tolist()), kv_len.tolist(), strict=True)
        masks = [visibility(len(tree), keys, tree.tolist(), None, q.device) for tree, keys in trees]
        options["custom_mask"] = torch.cat([mask.flatten() for mask in masks])
    module, starts = sglang.get(f"{_OPS}.extend_attention"), starts.long()
    if not sglang.invariant:
        extend = partial(module.extend_attention_fwd, k_scale=1.0, v_scale=1.0, **options)
        return lambda q, k, v, out: extend(q, k[fresh], v[fresh], out, k, v, starts, *past)
    if reach > 0:
        past = module.align_window_kv_to_tiles(*past, start, len(new))
        options["window_start_pos"] = prefix - past[0].diff()
    keys = module.build_unified_kv_indices(*past, starts[:-1], new, fresh, len(new))
    extend = partial(module.extend_attention_fwd_unified, **options)
    return lambda q, k, v, out: extend(q, out, k, v, 1.0, 1.0, starts, *keys)


def _linear_attention(sglang: Engine, *args: Any) -> tuple[Tensor, Tensor]:
    inputs, state, starts = packed(*args)
    if args[0].shape[1] == 1:
        scan = sglang.get(f"{_OPS}.fla.fused_recurrent:fused_recurrent_gated_delta_rule")
        out, state = scan(*inputs, 1.0, state, output_final_state=True, cu_seqlens=starts)
    else:  # it updates the state in place
        scan = sglang.get(f"{_OPS}.fla.chunk:chunk_gated_delta_rule")
        places = torch.arange(len(state), dtype=torch.int32, device=state.device)
        out = scan(*inputs, 1.0, state, initial_state_indices=places, cu_seqlens=starts)[0]
    return out.view(args[2].shape), state.mT


def _gated_norm(sglang: Engine, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    norm = sglang.get(f"{_OPS}.fla.layernorm_gated:rms_norm_gated")
    return norm(x=x, weight=weight, bias=None, eps=eps, is_rms_norm=True)


def _matmul(sglang: Engine, a: Tensor, b: Tensor) -> Tensor:
    return sglang.get(f"{_INVARIANT}:_matmul_persistent_triton")(a, b, out_dtype=a.dtype)


_MODES = [Engine("sglang", "sglang", _prepare, invariant) for invariant in (False, True)]
KERNELS = [
    _MODES[0].kernel("rmsnorm", _gated_norm),
    _MODES[1].kernel("matmul", _matmul),
    _MODES[1].kernel("log_softmax", f"{_INVARIANT}:log_softmax"),
    _MODES[1].kernel("rmsnorm", f"{_INVARIANT}:rms_norm_batch_invariant"),
    _MODES[0].kernel("attention", _plan_attention),
    _MODES[1].kernel("attention", _plan_attention, chunk=_LAST_CHUNK),
    *(mode.kernel("linear_attention", _linear_attention, chain=DRAFTS_UNKNOWN) for mode in _MODES),
]
