"""Wraps the kernels that torch compiles: torch.compile of each op, and FlexAttention."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core import cuda
from samebits._core.errors import Unsupported
from samebits._core.suites.ops import OPS

# On a GPU, Inductor picks its decoding template only for a batch size that is static, which under
# `dynamic=True` is 1 alone, so the bits would change for a reason of ours. That template also has
# no valid configuration once tokens × query heads per key head pass 128.
_ONE_TEMPLATE = {"FORCE_USE_FLEX_ATTENTION": True}


@contextmanager
def _no_silent_fallback() -> Iterator[None]:
    """Keep dynamo from running eagerly, under this kernel's name, past its recompile limit."""
    from torch._dynamo import config

    with config.patch(
        recompile_limit=1024, accumulated_recompile_limit=8192, fail_on_recompile_limit_hit=True
    ):
        yield


@cache
def _compile(function: Function, *key: object) -> Function:
    """Compile `function` once for each weight shape and dtype, with the number of rows dynamic.

    dynamo keys what it has compiled by code object. A copy of the code for each `key` keeps one
    case's shapes from deciding how another is compiled.
    """

    def call(*args: Any) -> Tensor:
        return function(*args)

    call.__code__ = call.__code__.replace(co_name=f"call_{abs(hash((function, key)))}")
    return torch.compile(call, fullgraph=True, dynamic=False)


def _plan_rows(function: Function, x: Tensor, *rest: Any) -> Function:
    if x.is_cuda and x.dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(False):
        raise Unsupported("torch.compile takes bf16 only on a GPU that has it in hardware")
    weights = tuple(arg.shape for arg in rest if isinstance(arg, Tensor))
    compiled = _compile(function, x.shape[1], x.dtype, x.device, weights)

    def call(x: Tensor, *rest: Any) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return compiled(x, *rest)

    return call


@cache
def _compiled_flex() -> Function:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True, dynamic=True)


def _plan_flex(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Function:
    from torch.nn.attention.flex_attention import create_block_mask

    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if q.is_cpu and (not has_avx or sys.platform == "darwin"):
        raise Unsupported("on a CPU, torch's FlexAttention needs AVX2 and does not run on macOS")
    if q.is_cuda and not torch.version.hip and (too_old := cuda.needs_capability(8, 0)):
        raise Unsupported(too_old)
    if q.shape[-1] < 16:
        raise Unsupported("FlexAttention needs a head of at least 16 channels")
    if not all(x.is_contiguous() for x in (q, k, v)):
        raise Unsupported("other strides are not tried, since each takes several compilations")
    size, _, length, keys = mask.shape
    # Padded to whole blocks, since the kernel asks the mask about every slot of a partial block.
    padded = torch.nn.functional.pad(mask[:, 0], (0, -keys % 128, 0, -length % 128))
    # Flat, in one of a few static sizes: Inductor's CPU template garbles a mask's symbolic sizes.
    flat = padded.new_zeros(max(2**24, 2 ** (padded.numel() - 1).bit_length()))
    flat[: padded.numel()] = padded.flatten()
    strides = torch.tensor([padded[0].numel(), padded.shape[2]], device=q.device)
    torch._dynamo.mark_static(flat)
    torch._dynamo.mark_static(strides)

    def visible(request: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return flat[request * strides[0] + query * strides[1] + key]

    blocks = create_block_mask(visible, size, None, length, keys, device=q.device)
    options = {"block_mask": blocks, "kernel_options": _ONE_TEMPLATE if q.is_cuda else None}
    return lambda q, k, v, _: _compiled_flex()(q, k, v, enable_gqa=True, **options)


def _needs_compiler() -> str | None:
    if not any(map(shutil.which, ("g++", "clang++"))):
        return "torch.compile needs a C++ compiler: install g++"
    return cuda.why_triton_cannot_launch() if torch.cuda.is_available() else None


def kernels(baselines: dict[str, Function]) -> list[Kernel]:
    """Return FlexAttention, and a compiled kernel for each op's plain torch function."""
    compiled = partial(Kernel, settings=_no_silent_fallback, missing=_needs_compiler)
    return [
        *(
            compiled(op, "torch-compile", plan=partial(_plan_rows, function))
            for op, function in baselines.items()
            if "cache" not in OPS[op].checks  # every length would be compiled anew
        ),
        compiled("attention", "torch-flex", plan=_plan_flex),
    ]
