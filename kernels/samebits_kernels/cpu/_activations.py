"""Computes activations, sines and cosines in fp64, rounded to fp32 and then to the dtype."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from samebits_kernels._guard import guarded
from samebits_kernels._validate import check_floats, require
from samebits_kernels.cpu import _functions as f
from samebits_kernels.cpu import _memory as memory
from samebits_kernels.cpu._launch import Launcher, inlined, view
from samebits_kernels.cpu._memory import Vector

_TASK = 4096  # elements
_MAX_ANGLE = 2.0**27


def _gelu_tanh(x: float) -> float:
    return x * f.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 √(2/π)


FORMULAS: dict[str, Callable[[float], float]] = {
    "silu": lambda x: x * f.sigmoid(x),
    "gelu": lambda x: x / 2 * f.erfc(x * -0.7071067811865476),
    "gelu_tanh": _gelu_tanh,
    "mish": lambda x: x * f.tanh(f.softplus(x)),
    "softplus": lambda x: f.softplus(x),
    "sigmoid": lambda x: f.sigmoid(x),
    "tanh": lambda x: f.tanh(x),
    "erf": lambda x: f.erf(x),
    "exp": lambda x: f.exp(x),
    "log": lambda x: f.log(x),
    "sqrt": lambda x: f.sqrt(x),
    "rsqrt": lambda x: 1 / f.sqrt(x),
    "sin": lambda x: f.sine(x, 0.0),
    "cos": lambda x: f.sine(x, 0.5),
}


@cache
def _launcher(name: str) -> Launcher:
    formula, largest = inlined(FORMULAS[name]), _MAX_ANGLE if name in ("sin", "cos") else 0.0

    def kernel(shared_state: Any, x: Vector, times: Vector, out: Vector, count: int) -> int:
        refused = False
        while True:
            start = memory.claim(shared_state) * _TASK
            if start >= count:
                break
            source, target = x[start:], out[start:]
            size, factors = min(_TASK, count - start), times[start:]
            for i in range(size):
                refused |= largest > 0 and largest < abs(source[i]) < float("inf")
                target[i] = formula(source[i] * 1.0)
            for i in range(size if memory.exists(times) else 0):
                target[i] = target[i] * factors[i]
        return 1 if refused else 0

    # Cached code is linked by name, so two functions must not share one.
    formula.py_func.__qualname__, kernel.__name__, kernel.__qualname__ = f"{name}_of", name, name
    return Launcher(kernel)


@guarded
def activation(x: Tensor, name: str, times: Tensor | None = None) -> Tensor:
    """Apply one of `FORMULAS` to each element, round, and multiply by `times` if it is given."""
    check_floats(x)
    if times is not None:
        check_floats(x, times := times.contiguous())
        require(times.shape == x.shape, "the shapes do not match")
    require(name in FORMULAS, f"there is no activation {name!r}")
    x = x.contiguous()
    out, count = torch.empty_like(x), x.numel()
    operands = view(x)[0], 1, view(times)[0], 1, out.data_ptr(), 1, count
    if _launcher(name)((x.dtype,) * 3, 8 * count, operands)[1]:
        raise ValueError("an angle is larger than 2^27")
    return out
