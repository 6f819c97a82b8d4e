"""The open blocks, what each thread is running, and how a gap is reported."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from samebits._invariant import Coverage, NotInvariantError


@dataclass(eq=False)
class Block:
    names: dict[Module, str]  # every covered module
    roots: dict[Module, Module]  # for each, the module given to `invariant` that holds it
    families: Collection[str]  # ops of other families keep torch's kernels
    strict: bool
    on_gap: Callable[[NotInvariantError], None] | None
    grad: bool
    self_tested: set[Module] = field(default_factory=set)  # the roots with a transformers model
    coverage: Coverage = field(default_factory=Coverage)
    thread: int = field(default_factory=threading.get_ident)
    reported: set[tuple[str, str]] = field(default_factory=set)

    def address(self, module: Any) -> str:
        kind, name = type(module).__name__, self.names.get(module)
        return f"{name} ({kind})" if name else kind

    def report(self, error: NotInvariantError) -> None:
        """Raise, or list the gap once for each class of module."""
        if self.strict:
            raise error
        key = error.op, (error.module or "").rpartition("(")[2]
        if key not in self.reported:
            self.reported.add(key)
            self.coverage.uncovered += (error.gap,)
            if self.on_gap:
                self.on_gap(error)


class _Running(threading.local):
    """What one thread knows about the call of a covered module that it is in."""

    block: Block | None = None
    pooled = False  # whether this call has met a statistic of the batch
    masks: Any = None  # the attention masks that this call has analysed
    adapted: Module | None = None  # the module whose arguments were last prepared
    documents: Tensor | None = None  # [B, L] in a packed call: a number for each token's document
    packing: Any = None  # what the outermost model was told of its tokens' padding and packing
    watches_batch = False  # whether `batch_axis` is following the values of this call
    attend: Any = None  # replaces `attention.attend` while `decoding` records a layer
    has_mode = False


running = _Running()
open_blocks: list[Block] = []


@contextmanager
def setting(**values: Any) -> Iterator[None]:
    before = {name: getattr(running, name) for name in values}
    vars(running).update(values)
    try:
        yield
    finally:
        vars(running).update(before)


def innermost(module: object = None) -> Block | None:
    """Return the latest block that covers `module`, or any module. This thread's come first."""
    blocks = [block for block in open_blocks if module is None or module in block.names]
    blocks.sort(key=lambda block: block.thread == threading.get_ident())
    return blocks[-1] if blocks else None


def watching(family: str) -> bool:
    """Whether a covered module is running, and ops of this family are to be replaced."""
    block = running.block
    return bool(block and family in block.families and torch._C._is_torch_function_mode_enabled())


EXEMPT, HOOK = object(), object()


def callers() -> Iterator[object]:
    """Yield the object of each method on the stack, innermost first.

    Optimisers, our kernels and `sample` appear as EXEMPT, and the runner of hooks as HOOK.
    """
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        code, source = frame.f_code, frame.f_globals.get("__name__") or ""
        if source.startswith(("samebits_kernels", "samebits._invariant.sampling")):
            yield EXEMPT
        elif code.co_name == "inner" and source == "torch.nn.modules.module":
            yield HOOK
        elif code.co_argcount and code.co_varnames[0] == "self":
            owner = frame.f_locals.get("self")
            if not isinstance(owner, Tensor | TorchFunctionMode):
                yield EXEMPT if isinstance(owner, Optimizer) else owner


def gap(op: str, remedy: str = "", *, hooks: bool = True) -> NotInvariantError | None:
    """Describe `op` with the module that is running. Return None if its caller is exempt."""
    block = running.block or innermost()
    for owner in callers():
        if owner is EXEMPT or (owner is HOOK and not hooks):
            return None
        if isinstance(owner, Module) and block is not None:
            return NotInvariantError(op, block.address(owner), remedy)
    return NotInvariantError(op, None, remedy)


def report(error: NotInvariantError | None) -> None:
    if error is not None and (block := running.block or innermost()):
        block.report(error.with_traceback(None))


_lock = threading.RLock()
_changes: dict[object, tuple[int, ExitStack]] = {}


@contextmanager
def shared(key: object, change: Callable[[ExitStack], None]) -> Iterator[None]:
    """Make a change that lasts until the last block that needs it ends, in whatever order."""
    with _lock:
        users, undo = _changes.get(key) or (0, ExitStack())
        if not users:
            change(undo)
        _changes[key] = users + 1, undo
    try:
        yield
    finally:
        with _lock:
            users, undo = _changes.pop(key)
            if users > 1:
                _changes[key] = users - 1, undo
            else:
                undo.close()


def assign(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute of a class, a Python module or an object until `undo` closes."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
