"""Running a model on invariant kernels. docs/reference/api.md gives the limits."""

import warnings
from contextlib import AbstractContextManager

FAMILIES = ("matmul", "attention", "norm", "activation")


class Coverage:
    """`uncovered` names what was met so far that may still depend on the schedule."""

    def __init__(self) -> None:
        self.uncovered: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Coverage(uncovered={self.uncovered!r})"


def invariant(model: object, *, grad: bool = False) -> AbstractContextManager[Coverage]:
    """Within the block, a token's logits depend only on the tokens that it can see.

    `model` is any `torch.nn.Module`. Its logits have the same bits whatever the batch, padding,
    cache, chunking or speculation. It runs without gradients unless `grad` is true, and is as it
    was once the block ends.

    Whatever cannot be covered runs as usual and is named, in a RuntimeWarning and in `uncovered`:

        with samebits.invariant(model) as block:
            model.generate(ids, prompt_lookup_num_tokens=4)
        assert not block.uncovered
    """
    from samebits._invariant.block import covering

    return covering(model, on_gap=_warn, grad=grad)


def _warn(gap: str) -> None:
    message = f"samebits.invariant cannot cover {gap}. Logits may still depend on the schedule."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
