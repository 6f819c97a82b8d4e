"""Guards every kernel against calls that torch would otherwise get wrong in silence.

A kernel reads and writes raw memory. Neither a tracer nor autograd sees that, and torch does not
check that the memory is there.
"""

from collections.abc import Callable
from functools import partial, wraps
from operator import mul
from typing import Any, TypeVar, cast

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from samebits_kernels._batch import PagedBatch

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])
_TRACING_MODES = _C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE
_PRE_DISPATCH = _C.DispatchKey.PreDispatch
_TRACED = (
    "the invariant kernels cannot run under torch.jit.trace, make_fx, torch.export, fake "
    "tensors, torch.func or forward-mode AD; call them eagerly or under torch.compile"
)
_MAX_ELEMENTS = 2**40  # a broadcast view can have any size, and scratch sizes must not overflow


def guarded(kernel: _Kernel, *, custom_op: bool = False) -> _Kernel:
    """Refuse tracing and missing memory, and make a backward pass through the result raise.

    torch.compile runs the kernel eagerly, between two graphs, unless it is a `custom_op`.
    """

    @wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        checked = not (custom_op and is_compiling())
        if checked:
            if is_dynamo_compiling():
                return torch.compiler.disable(call)(*args, **kwargs)
            if is_traced():
                raise ValueError(_TRACED)
        differentiated = []
        for x in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(x, Tensor):
                if checked:
                    _check_memory(x)
                if x.requires_grad:
                    differentiated.append(x)
            elif checked and isinstance(x, PagedBatch):
                for table in (x.block_table, x.query_start, x.kv_len, x.parents):
                    if table is not None:
                        _check_memory(table)
        if not differentiated or not torch.is_grad_enabled():
            return kernel(*args, **kwargs)
        with torch.no_grad():
            result = kernel(*args, **kwargs)
        if isinstance(result, tuple):
            return tuple(_NoBackward.apply(out, *differentiated) for out in result)
        return _NoBackward.apply(result, *differentiated)

    return cast(_Kernel, call)


guarded_op = partial(guarded, custom_op=True)


def is_traced() -> bool:
    return bool(
        _C._is_tracing()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (_C._len_torch_dispatch_stack() and any(map(_C._get_dispatch_mode, _TRACING_MODES)))
    )


def _check_memory(x: Tensor) -> None:
    try:
        storage, count = x.untyped_storage(), x.numel()
        if count > _MAX_ELEMENTS:
            raise ValueError(f"a tensor of {x.shape} has more than 2^40 elements")
        start, span = storage.data_ptr(), count
        if not x.is_contiguous():
            strides = x.stride()
            span = sum(map(mul, x.shape, strides)) - sum(strides) + 1
        fits = x.data_ptr() + span * x.itemsize <= start + storage.nbytes()
        if (start and fits and not x.is_neg()) or not count:
            return
    except RuntimeError:  # sparse, nested, or a subclass that wraps other tensors
        pass
    raise ValueError(
        f"expected a dense tensor whose storage holds all its elements, but a {type(x).__name__} "
        f"on {x.device} is sparse, fake or a lazy view, or its storage was freed or shrunk"
    )


class _NoBackward(torch.autograd.Function):
    """Ties a result to the inputs. Raising at the call would refuse every module's weight."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        ctx.shapes = [x.shape for x in inputs]
        return out.detach()  # autograd would forbid writing to `out` itself

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refusal = torch.ops.samebits_kernels.refuse_backward(gradient)
        return None, *(refusal.expand(shape) for shape in ctx.shapes)


# An op, so that torch.compile raises when the backward pass runs, and not when it is traced.
@torch.library.custom_op("samebits_kernels::refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError(
        "the invariant kernels have no backward pass: use samebits.invariant, which has one, or "
        "detach their inputs"
    )


_refuse_backward.register_fake(lambda gradient: gradient.new_empty((), dtype=torch.float32))
