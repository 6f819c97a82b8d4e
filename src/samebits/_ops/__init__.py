"""The ops: their inputs, how a schedule becomes kernel calls, and their references."""

from functools import lru_cache

import torch

from samebits._ops.attention import Attention
from samebits._ops.base import Op
from samebits._ops.decoder import decoder_weights
from samebits._ops.matmul import Matmul
from samebits._ops.rmsnorm import RMSNorm
from samebits._ops.softmax import LogSoftmax, Softmax
from samebits._ops.verify import Verify
from samebits._suites.shapes import Shape

_CLASSES: dict[str, type[Op]] = {
    op.name: op for op in (Matmul, Softmax, LogSoftmax, RMSNorm, Attention, Verify)
}


@lru_cache(maxsize=1)
def make_op(name: str, shape: Shape, dtype: str, device: torch.device) -> Op:
    """Inputs are drawn on first use, and shared by consecutive cases."""
    return _CLASSES[name](shape, dtype, device)


def forget_inputs() -> None:
    """Free the inputs, and make sure that none which a kernel altered is used again."""
    make_op.cache_clear()
    decoder_weights.cache_clear()
