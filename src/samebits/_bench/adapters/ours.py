"""Registers the project's invariant kernels, and the controls that vary on purpose."""

from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor

from samebits._bench.adapters.kernel import Function, Kernel
from samebits._core import cuda
from samebits._core.suites.ops import OPS, checks_of


def _plan_import(module: str, name: str, *_: Any, **__: Any) -> Function:
    """Import the kernel at its first call, since importing Triton is slow and may fail."""
    return getattr(import_module(f"samebits_kernels.{module}"), name)


def _plan_fp8(module: str, _: Tensor, b: Tensor) -> Function:
    weight, scale = _plan_import(module, "quantize_fp8")(b.T)
    matmul = _plan_import(module, "matmul_fp8")
    return lambda a, _: matmul(a, weight.T, scale)


def _invariant(name: str, **limits: Any) -> list[Kernel]:
    return [
        Kernel(
            op,
            name,
            plan=partial(_plan_import, name, op),
            claims=tuple(checks_of(op)),
            serving=OPS[op].paged,
            **limits,
        )
        for op in OPS
        if name in OPS[op].ours
    ]


def _invariant_fp8(name: str, **limits: Any) -> Kernel:
    plan, claims = partial(_plan_fp8, name), tuple(checks_of("matmul"))
    return Kernel("matmul", name, plan=plan, claims=claims, dtypes=("fp8",), **limits)


def _dispatched(op: str, name: str, function: str) -> Kernel:
    plan = partial(_plan_import, "_dispatch", function)
    return Kernel(op, name, plan=plan, claims=tuple(checks_of(op)), devices=("cpu",))


_PORTABLE_SLOWNESS = 16
_ON_GPU: dict[str, Any] = {"devices": ("cuda",), "emulable": True}

KERNELS = [
    *_invariant("cpu", devices=("cpu",)),
    # What `samebits.invariant` uses for a model's own masks, and for attention written by hand.
    _dispatched("attention", "cpu-dense", "attention"),
    _dispatched("matmul", "cpu-chain", "batched_product"),
    *_invariant("portable", slowness=_PORTABLE_SLOWNESS),
    _invariant_fp8("portable", slowness=_PORTABLE_SLOWNESS),
    *_invariant("triton", missing=cuda.needs_triton, **_ON_GPU),
    _invariant_fp8(
        "triton", missing=lambda: cuda.needs_triton() or cuda.needs_capability(8, 9), **_ON_GPU
    ),
    *(
        Kernel(
            "matmul",
            name,
            plan=partial(_plan_import, "triton.controls", function),
            control=True,
            missing=cuda.needs_triton,
            **_ON_GPU,
        )
        for name, function in (("split-k", "matmul_split_k"), ("atomic", "matmul_atomic"))
    ),
]
