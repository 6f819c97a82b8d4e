"""The project's invariant kernels, and the controls that vary on purpose."""

from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from samebits._base import cuda
from samebits._kernels.kernel import Function, Kernel
from samebits._kernels.stock import needs_fp8
from samebits._suites.ops import OPS, checks_of


@cache
def _function(module: str, name: str) -> Function:
    return getattr(import_module(f"samebits_kernels.{module}"), name)


def _plan_import(module: str, name: str, *_: Any, **__: Any) -> Function:
    """Imported at the first call, since importing Triton is slow and may be impossible."""
    return _function(module, name)


def _plan_fp8(module: str, _: Tensor, b: Tensor) -> Function:
    weight, scale = _function(module, "quantize_fp8")(b.T)
    matmul = _function(module, "matmul_fp8")
    return lambda a, _: matmul(a, weight.T, scale)


def _needs_triton() -> str | None:
    return cuda.needs_capability(8, 0) if find_spec("triton") else "triton is not installed"


def _invariant(name: str, **limits: Any) -> list[Kernel]:
    kernels = [
        Kernel(
            op,
            name,
            plan=partial(_plan_import, name, op),
            claims=tuple(checks_of(op)),
            serving=op == "attention",
            **limits,
        )
        for op in OPS
        if name in OPS[op].ours
    ]
    missing = limits.pop("missing", lambda: None)
    fp8 = Kernel(
        "matmul",
        name,
        plan=partial(_plan_fp8, name),
        claims=tuple(checks_of("matmul")),
        dtypes=("fp8",),
        missing=lambda: missing() or (needs_fp8() if name == "triton" else None),
        **limits,
    )
    return [*kernels, fp8]


KERNELS = [
    *_invariant("portable"),
    *_invariant("triton", devices=("cuda",), missing=_needs_triton),
    *(
        Kernel(
            "matmul",
            name,
            plan=partial(_plan_import, "triton.controls", function),
            devices=("cuda",),
            control=True,
            missing=_needs_triton,
        )
        for name, function in (("split-k", "matmul_split_k"), ("atomic", "matmul_atomic"))
    ),
]
