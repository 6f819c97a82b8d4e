"""The ops: their inputs, how a schedule becomes kernel calls, and their references."""

from functools import lru_cache
from pkgutil import resolve_name

import torch

from samebits._bench.ops.base import Op
from samebits._bench.ops.decoder import decoder_weights
from samebits._core.suites.ops import OPS
from samebits._core.suites.shapes import Shape


def new_op(name: str, shape: Shape, dtype: str, device: torch.device) -> Op:
    """Inputs are drawn on first use."""
    return resolve_name(OPS[name].source)(shape, dtype, device)


make_op = lru_cache(maxsize=1)(new_op)  # consecutive cases share their inputs


def forget_inputs() -> None:
    """Free the inputs, and make sure that none which a kernel altered is used again."""
    make_op.cache_clear()
    decoder_weights.cache_clear()
