"""Calls vLLM's Triton kernels as vLLM does, by default and under VLLM_BATCH_INVARIANT=1."""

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
from samebits._core.errors import Unsupported
from samebits_kernels import PagedBatch

_BACKEND = "v1.attention.backends.triton_attn"
_INVARIANT = "model_executor.determinism.batch_invariant"
_FLA = "third_party.flash_linear_attention.ops"
_NOT_RUN = f"""{_FLA} model_executor _aiter_ops config config.cache sampling_params v1.outputs
    model_executor.layers.quantization.utils.quant_utils v1.worker.gpu.buffer_utils
    v1.attention.ops.triton_prefill_attention v1.attention.ops.triton_reshape_and_cache_flash"""
_NO_TREE = "vLLM's Triton backend takes no tree mask"
_CAPTURE_SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]  # of its CUDA graphs


def _prepare(invariant: bool) -> None:
    stand_in("vllm", "vllm.platforms", *(f"vllm.{name}" for name in _NOT_RUN.split()))
    stand_in("vllm.triton_utils.importing", HAS_TRITON=True)
    stand_in(
        "vllm.v1.attention.backends.utils", get_num_attention_heads_from_layers=lambda c, _: c.heads
    )
    stand_in("vllm.utils.torch_utils", async_tensor_h2d=torch.as_tensor)
    envs = import_module("vllm.envs")
    vars(envs).update(VLLM_BATCH_INVARIANT=invariant, VLLM_CONFIGURE_LOGGING=False)
    interface, card = import_module("vllm.platforms.interface"), gpu()
    stand_in(
        "vllm.utils.mem_utils",
        get_max_shared_memory_bytes=lambda: card.shared_memory_per_block_optin,
    )
    answers = {
        "_enum": interface.PlatformEnum.CUDA,
        "device_type": "cuda",
        "get_device_capability": lambda *_, **__: interface.DeviceCapability(
            card.major, card.minor
        ),
        "get_device_name": lambda *_: card.name,
        "num_compute_units": lambda *_: card.multi_processor_count,
    }
    stand_in("vllm.platforms", current_platform=type("Cuda", (interface.Platform,), answers)())
    modes = SimpleNamespace(FULL_AND_PIECEWISE=0, FULL_DECODE_ONLY=1, FULL=2)
    stand_in("vllm.config", CUDAGraphMode=modes)


def _plan_attention(
    vllm: Engine, q: Tensor, k: Tensor, v: Tensor, batch: PagedBatch, **how: Any
) -> Function:
    """Let vLLM's metadata builder, with a default server's settings, choose how to split keys."""
    if batch.parents is not None:
        raise Unsupported(_NO_TREE)
    require_dense(q)
    model = SimpleNamespace(rswa_window=None, get_head_size=lambda: k.shape[3])
    model.get_num_kv_heads = lambda _: k.shape[2]
    config = SimpleNamespace(
        heads=q.shape[1],
        model_config=model,
        parallel_config=None,
        compilation_config=SimpleNamespace(
            cudagraph_mode=0, cudagraph_capture_sizes=_CAPTURE_SIZES
        ),
        scheduler_config=SimpleNamespace(max_num_seqs=1024),
        speculative_config=None,
    )
    cache = SimpleNamespace(block_size=k.shape[1], num_kv_heads=k.shape[2], head_size=k.shape[3])
    builder = vllm.get(f"{_BACKEND}:TritonAttentionMetadataBuilder")(cache, [], config, q.device)
    common = vllm.get("v1.attention.backend:CommonAttentionMetadata")(
        query_start_loc=batch.query_start,
        query_start_loc_cpu=None,
        seq_lens=batch.kv_len,
        num_reqs=len(batch.kv_len),
        num_actual_tokens=len(q),
        max_query_len=batch.max_query_len,
        max_seq_len=batch.max_kv_len,
        block_table_tensor=batch.block_table,
        slot_mapping=None,
    )
    metadata, unified = vars(builder.build(0, common)), vllm.get(f"{_BACKEND}:unified_attention")
    options = {name: metadata[name] for name in metadata if "softmax_seg" in name or "3D" in name}
    options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"))
    options |= {"softmax_scale": how["scale"], "causal": True, "softcap": how["softcap"] or 0}
    options["window_size"] = (how["window"] - 1, 0) if how["window"] else (-1, -1)
    lengths = batch.query_start, batch.max_query_len, batch.kv_len, batch.max_kv_len

    def attend(q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Tensor:
        out = q.new_empty(q.shape)
        unified(q, k, v, out, *lengths, block_table=batch.block_table, **options)
        return out

    return attend


def _logprobs(vllm: Engine, x: Tensor) -> Tensor:
    tokens = torch.arange(x.shape[1], device=x.device).repeat(len(x), 1)
    logprobs = vllm.get("v1.worker.gpu.sample.logprob:compute_token_logprobs")
    return logprobs(x.contiguous(), tokens).to(x.dtype)


def _gated_norm(vllm: Engine, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return vllm.get(f"{_FLA}.layernorm_guard:rmsnorm_fn")(x, weight, None, eps=eps)


def _linear_attention(vllm: Engine, *args: Any) -> tuple[Tensor, Tensor]:
    inputs, state, starts = packed(*args)
    if args[0].shape[1] == 1:
        scan = vllm.get(f"{_FLA}.fused_recurrent:fused_recurrent_gated_delta_rule")
        out, state = scan(*inputs, 1.0, state, inplace_final_state=False, cu_seqlens=starts)
    else:
        scan = vllm.get(f"{_FLA}.chunk:chunk_gated_delta_rule")
        out, state = scan(*inputs, 1.0, state, output_final_state=True, cu_seqlens=starts)
    return out.view(args[2].shape), state.mT


_MODES = [Engine("vllm", "vllm", _prepare, invariant) for invariant in (False, True)]
KERNELS = [
    _MODES[0].kernel("log_softmax", _logprobs),
    _MODES[0].kernel("rmsnorm", _gated_norm),
    _MODES[0].kernel("linear_attention", _linear_attention, chain=DRAFTS_UNKNOWN),
    _MODES[1].kernel("matmul", f"{_INVARIANT}:mm_batch_invariant"),
    _MODES[1].kernel("softmax", f"{_INVARIANT}:softmax"),
    _MODES[1].kernel("log_softmax", f"{_INVARIANT}:log_softmax"),
    _MODES[1].kernel("rmsnorm", f"{_INVARIANT}:rms_norm_batch_invariant"),
    *(mode.kernel("attention", _plan_attention, tree=_NO_TREE) for mode in _MODES),
]
