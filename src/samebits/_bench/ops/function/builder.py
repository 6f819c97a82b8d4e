"""A suite's function: its kernel is a builder, which returns the arguments of `check_function`."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from reprlib import repr as short

import torch

from samebits._bench.adapters.caller import call
from samebits._bench.adapters.example import example_of
from samebits._bench.adapters.kernel import Kernel
from samebits._bench.ops.base import TORCH_DTYPES
from samebits._core.declare import declaration_of
from samebits._core.errors import Unsupported, UsageError, known
from samebits._core.suites.case import Case
from samebits._core.suites.dtypes import FLOATS
from samebits._core.suites.ops import checks_of

_BUILDER = "For the op function, a kernel builds an example: it returns dict(fn=..., args=...)"


def builder_options(builder: Kernel, case: Case, device: torch.device) -> dict[str, object]:
    """Return the shape's keys, which a builder must take, and `dtype` and `device` if it does."""
    assert builder.function is not None
    offered = {"dtype": TORCH_DTYPES[case.dtype], "device": device}
    try:
        signature = inspect.signature(builder.function)
        taken = {name: offered[name] for name in offered if name in signature.parameters}
        signature.bind(**taken | case.shape.sizes)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"kernel {builder.name}: {error}. "
            f"{_BUILDER}, and may take dtype, device and the shape's keys"
        ) from None
    return taken | case.shape.sizes


def built(builder: Kernel, case: Case, device: torch.device) -> Kernel:
    """Call the builder, and return the function that it gives as a kernel with an example."""
    assert builder.function is not None
    options, on_gpu = builder_options(builder, case, device), device.type == "cuda"
    with torch.random.fork_rng([device] * on_gpu):  # seeded, so that the example never changes
        torch.default_generator.manual_seed(0)
        if on_gpu:
            torch.cuda.manual_seed(0)
        keys = call("building the example", None, builder.function, **options)
    if not isinstance(keys, Mapping) or not keys.keys() >= {"fn", "args"}:
        raise UsageError(f"{_BUILDER}, not {short(keys)}")
    for key in keys:
        known("key of an example", str(key), inspect.signature(example_of).parameters)
    example, declared = example_of(**keys), declaration_of(keys["fn"])
    if "dtype" not in options and example.dtype in FLOATS and example.dtype != case.dtype:
        raise Unsupported(f"its example is in {example.dtype}, and its builder takes no dtype")
    if example.device.type != device.type:
        raise Unsupported(f"its example is on {example.device.type}, not on {device.type}")
    claims = tuple(name for name in checks_of(case.op) if name in builder.claims + declared.claims)
    precision = builder.precision or declared.precision
    return replace(
        builder, function=keys["fn"], example=example, claims=claims, precision=precision
    )
