"""The ops: their inputs, how a schedule becomes kernel calls, and their references."""

from pkgutil import resolve_name

import torch

from samebits._bench.ops.base import Op, shared_op
from samebits._bench.ops.decoder import decoder_weights
from samebits._core.suites.ops import OPS
from samebits._core.suites.shapes import Shape


def op_class(name: str) -> type[Op]:
    return resolve_name(OPS[name].source)


def make_op(name: str, shape: Shape, dtype: str, device: torch.device) -> Op:
    return shared_op(op_class(name), shape, dtype, device)


def forget_inputs() -> None:
    """Free the inputs, and make sure that none which a kernel altered is used again."""
    shared_op.cache_clear()
    decoder_weights.cache_clear()
