"""The `with` block: what is changed on entry, and put back on exit."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.utils import checkpoint

from samebits._core.errors import UsageError
from samebits._invariant import (
    FAMILIES,
    Coverage,
    NotInvariantError,
    batch_axis,
    decoding,
    hf_patches,
    layouts,
    lineage,
    shortcuts,
    state,
)
from samebits._invariant.gradients import Func
from samebits._invariant.mode import join, leave, mode_on
from samebits._invariant.state import Block, assign, open_blocks, running, setting, shared, watching

_PROXY = torch._C._TorchDispatchModeKey.PROXY  # make_fx and torch.export
_SCRIPT = "Use the Python module or function that it was made from."


@contextmanager
def covering(
    modules: Any,
    families: Collection[str] = FAMILIES,
    on_gap: Callable[[NotInvariantError], None] | None = None,
    grad: bool = True,
    strict: bool = False,
) -> Iterator[Coverage]:
    """Open `invariant` on a module or a tuple of them. By default gaps are only listed."""
    roots = modules if isinstance(modules, tuple) else (modules,)
    for root in roots or [None]:
        if not isinstance(root, Module):
            raise UsageError(f"expected a torch.nn.Module, not a {type(root).__name__}")
    names = {module: name for root in roots[::-1] for name, module in root.named_modules()}
    holders = {module: root for root in roots[::-1] for module in root.modules()}
    self_tested = {holders[module] for module in names if layouts.is_model(module)}
    block = Block(names, holders, families, strict, on_gap, grad, self_tested)
    with _opened(block):
        for module in names:
            if isinstance(module, torch.jit.ScriptModule):
                block.report(NotInvariantError("TorchScript", block.address(module), _SCRIPT))
        if set(families) == set(FAMILIES):
            layouts.self_test(block, _calling)
        yield block.coverage


@contextmanager
def _opened(block: Block) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(shared("torch", _patch_torch))
        lineage.mark_weights(block.names, undo)
        hf_patches.patch(block.names, "attention" in block.families, undo)
        for module, name in block.names.items():
            adapter = layouts.adapter_for(module)
            undo.enter_context(shared(module, partial(_intercept, module, adapter)))
            if adapter or not name:
                change = partial(_intercept_forward, type(module), adapter)
                undo.enter_context(shared(("forward", type(module)), change))
        open_blocks.append(block)
        undo.callback(leave)
        undo.callback(open_blocks.remove, block)
        join()
        yield


def _intercept(module: Module, adapter: Func | None, undo: ExitStack) -> None:
    # The slot that Module.compile fills. Unlike a pair of hooks it survives a KeyboardInterrupt,
    # and torch leaves it out of copies and pickles.
    attributes, slot = vars(module), "_compiled_call_impl"
    if slot in attributes:
        undo.callback(attributes.__setitem__, slot, attributes[slot])
    undo.callback(attributes.pop, slot, None)
    call = _call_linear if type(module) is Linear else _call
    attributes[slot] = partial(call, module, adapter, module._call_impl)
    if decoding.is_layer(module):
        attributes[slot] = layer = decoding.Layer(module, attributes[slot])
        undo.callback(layer.forget)


def _intercept_forward(kind: type[Module], adapter: Func | None, undo: ExitStack) -> None:
    """`model.forward(x)` goes round the slot, and so does a shallow copy of the model."""
    if not inspect.isfunction(stock := inspect.getattr_static(kind, "forward")):
        return

    @wraps(stock)
    def forward(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        # A shallow copy shares the table of children.
        twins = (m for block in open_blocks for m in block.names if m._modules is module._modules)
        covered = module if running.block or state.innermost(module) else next(twins, module)
        return _call(covered, adapter, partial(stock, module), *args, **kwargs)

    assign(kind, "forward", forward, undo)


def _call(module: Module, adapter: Func | None, stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    if running.block is None or not torch._C._is_torch_function_mode_enabled():
        if (block := state.innermost(module)) is None:
            return stock(*args, **kwargs)
        join()
        if torch.jit.is_tracing() or torch._C._get_dispatch_mode(_PROXY):
            remedy = "A trace cannot record our kernels, so trace the module outside the block."
            block.report(NotInvariantError("tracing", block.address(module), remedy))
            block = replace(block, families=())
        root = block.roots[module]
        rows = nullcontext() if root in block.self_tested else batch_axis.watch(args, kwargs)
        with _calling(block), _mixed_precision(root), rows:
            return _call(module, adapter, stock, *args, **kwargs)
    if adapter is None or running.adapted is module:
        return stock(*args, **kwargs)
    with setting(adapted=module):
        return adapter(module, stock, args, kwargs)


def _mixed_precision(root: Module) -> AbstractContextManager[Any]:
    """Return the autocast that a trainer has wrapped around the model's `forward`, if any.

    PEFT's `generate` goes round that wrapper, and would sample in another precision.
    """
    forward = vars(root).get("forward")
    while forward is not None and not torch._C._is_any_autocast_enabled():
        for cell in getattr(forward, "__closure__", None) or ():
            with suppress(ValueError):  # an empty cell
                if isinstance(cast := cell.cell_contents, torch.autocast):
                    return torch.autocast(cast.device, cast.fast_dtype, cast._enabled)
        forward = getattr(forward, "__wrapped__", None)
    return nullcontext()


@contextmanager
def _calling(block: Block, documents: Tensor | None = None) -> Iterator[None]:
    grad = torch.set_grad_enabled(block.grad and torch.is_grad_enabled())
    with grad, setting(block=block, pooled=False, masks={}, documents=documents), mode_on():
        yield


def _call_linear(module: Module, _: Func | None, stock: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Go straight to the kernel if nothing lies on the way. Most calls in decoding are these."""
    direct = watching("matmul") and not running.watches_batch
    if len(args) == 1 and direct and shortcuts.is_plain_linear(module):
        out = shortcuts.shortcut(shortcuts.linear, args[0], module)
        if out is not None:
            return out
    return _call(module, None, stock, *args, **kwargs)


def _patch_torch(undo: ExitStack) -> None:
    undo.callback(lineage.marks.clear)
    # generate compiles the model for a static cache, and a compiler would reorder sums.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    # Checkpointing runs a function again during the backward pass, and must find the same ops.
    for owner, name in (
        (checkpoint, "_checkpoint_without_reentrant_generator"),
        (checkpoint.CheckpointFunction, "apply"),
    ):
        assign(owner, name, partial(_checkpointed, getattr(owner, name)), undo)
    stock = torch._C.ScriptFunction.__call__

    def call_script(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if running.block or any(map(lineage.mark_of, lineage.tensors_in(args))):
            if source := getattr(function, "_torchdynamo_inline", None):
                return source(*args, **kwargs)
            state.report(state.gap("TorchScript", _SCRIPT))
        return stock(function, *args, **kwargs)

    assign(torch._C.ScriptFunction, "__call__", call_script, undo)


def _checkpointed(stock: Func, function: Func, /, *args: Any, **kwargs: Any) -> Any:
    in_call, block, documents = running.block, running.block or state.innermost(), running.documents

    def again(*args: Any, **kwargs: Any) -> Any:
        assert block is not None
        with ExitStack() as undo:
            if block not in open_blocks:  # the backward pass has come after the block
                undo.enter_context(_opened(block))
            undo.enter_context(_calling(block, documents) if in_call else mode_on())
            return function(*args, **kwargs)

    return stock(again if block and (in_call or running.has_mode) else function, *args, **kwargs)
