"""Records a function's work once, and does it again without its Python, as a CUDA graph does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from samebits_kernels.cpu._launch import recording

_aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
_FREE = ("new_empty", "empty_like", "promote_types")  # a replay need not repeat these
_COPIES = ("clone", "_to_copy", "type_as")
_WITH_OUT = ("add", "sub", "mul", "div", "neg", "clamp", "cat", "stack")  # which saves a copy
# Beside pointwise ops and views, these are known to give a shape that no value decides.
_OTHERS = """
    copy_ cat stack repeat_interleave new_ones zeros_like sum amax sort gather scatter_ masked_fill
    isfinite
""".split()  # noqa: SIM905


class Graph(TorchDispatchMode):
    """Within `with graph:`, torch's ops and our launches run as usual, and are also recorded.

    `replay` does them again on the same memory. Nothing that Python decided is decided again, and
    a launch knows its tensors by address alone. So the caller must know that nothing has changed
    but their values, and must not replay a graph that is not `complete`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.complete = True
        self.unstable: list[Tensor] = []  # will be elsewhere at a replay, so no step may read them
        self._alive: list[Tensor] = []

    def __enter__(self) -> "Graph":
        recording.steps = self.steps
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        recording.steps = None
        self.unstable.clear()
        super().__exit__(*exception)

    def one_step(self, step: Callable[[], Any] | None) -> AbstractContextManager[None]:
        return recording.one_step(step)

    def replay(self) -> None:
        for step in self.steps:
            step()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            result = op(*args, **kwargs or {})
            if recording.steps is not None and self.complete:
                self.complete = self._record(op, args, kwargs or {}, result)
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> bool:
        name = op.overloadpacket.__name__
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(_aliases(x, other) for x in operands for other in self.unstable):
            return False
        self._alive += (results := tree_leaves(result))
        is_view = all(
            isinstance(x, Tensor) and operands and _aliases(x, operands[0]) for x in results
        )
        if name in _FREE or (is_view and not op._schema.is_mutable):
            return True
        # `reshape` and `contiguous` count as views, even when they copy.
        known = torch.Tag.pointwise in op.tags or op.is_view or name in (*_COPIES, *_OTHERS)
        if (
            not known
            or torch.Tag.dynamic_output_shape in op.tags
            or {*map(type, results)} != {Tensor}
        ):
            return False
        if op._schema.is_mutable:  # a method is quicker to call than its op
            in_place = getattr(Tensor, name, op) if name.endswith("_") else op
            self.steps.append(partial(in_place, *args, **kwargs))
        elif name == "new_ones":
            self.steps.append(partial(result.fill_, 1))
        elif name in _COPIES:
            self.steps.append(partial(result.copy_, args[0]))
        elif name in _WITH_OUT:
            self.steps.append(partial(getattr(torch, name), *args, **kwargs, out=result))
        else:
            self.steps.append(partial(_write_again, results, partial(op, *args, **kwargs)))
        return True


def _write_again(results: list[Tensor], compute: Callable[[], Any]) -> None:
    values = compute()
    for result, value in zip(results, [values] if type(values) is Tensor else values, strict=True):
        result.copy_(value)
