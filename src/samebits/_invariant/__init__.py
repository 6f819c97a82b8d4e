"""Runs models on invariant kernels. docs/reference/invariant.md gives the rules."""

import warnings
from contextlib import AbstractContextManager

FAMILIES = ("matmul", "attention", "norm", "activation")


class NotInvariantError(RuntimeError):
    """Something inside `invariant` would give bits that depend on the schedule.

    `op` says what it is, `module` where it ran (or None, outside any module), and `remedy` what
    to do about it.
    """

    def __init__(self, op: str, module: str | None = None, remedy: str = "") -> None:
        super().__init__(op, module, remedy)
        self.op, self.module, self.remedy = op, module, remedy

    @property
    def gap(self) -> str:
        """The entry that `Coverage.uncovered` has for this error."""
        return self.op if self.module is None else f"{self.op} in {self.module}"

    def __str__(self) -> str:
        remedy = self.remedy or "Compute it outside the block, or from ops that are covered."
        return (
            f"samebits.invariant cannot cover {self.gap}. {remedy} "
            "With strict=False it runs anyway, and its bits may depend on the schedule."
        )


class Coverage:
    """`uncovered` lists what a block with `strict=False` has met so far and could not cover."""

    def __init__(self) -> None:
        self.uncovered: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Coverage(uncovered={self.uncovered!r})"


def invariant(
    *modules: object, strict: bool = True, grad: bool = True
) -> AbstractContextManager[Coverage]:
    """Within the block, a token's results depend only on the tokens that it can see.

    Whatever is computed from `modules` has the same bits under any batch, padding, packing, cache,
    chunking or speculation, or raises `NotInvariantError`:

        with samebits.invariant(policy, reference):
            trainer.train()

    With `strict=False` such an op runs as usual, and is named in a RuntimeWarning and in the
    block's `uncovered`. Gradients flow as they do outside the block, unless `grad` is false.
    """
    from samebits._invariant.block import covering

    return covering(modules, strict=strict, on_gap=_warn, grad=grad)


def _warn(error: NotInvariantError) -> None:
    message = f"samebits.invariant cannot cover {error.gap}. Results may depend on the schedule."
    warnings.warn(message, RuntimeWarning, stacklevel=2)
