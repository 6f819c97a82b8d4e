"""The `with` block: what is changed on entry, and put back on exit."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.nn import Linear, Module
from torch.nn.modules.module import _has_any_global_hook
from torch.utils import checkpoint

from samebits._core.errors import UsageError
from samebits._invariant import FAMILIES, Coverage, audit, hf_patches
from samebits._invariant.mode import Mode, linear, running, unwatched, watching
from samebits._invariant.shared import shared

# By the identity of a module's table of children, which a shallow copy shares.
_blocks_of: dict[int, list["_Block"]] = {}


class _Block:
    def __init__(
        self, model: Module, families: Collection[str], on_gap: Callable[[str], None], grad: bool
    ) -> None:
        self.families, self.on_gap, self.grad = families, on_gap, grad
        self.names = {module: name for name, module in model.named_modules()}
        self.coverage = Coverage()
        self.reported: set[tuple[str, type | None]] = set()
        self.warned = grad
        # A model that runs on either of these keeps no secrets in its eager attention.
        self.plain_attention = any(
            getattr(module, "_supports_sdpa", False)
            or getattr(module, "_supports_flex_attn", False)
            for module in self.names
        )

    def report(self, gap: str) -> None:
        if gap not in self.coverage.uncovered:
            self.coverage.uncovered += (gap,)
            self.on_gap(gap)

    def report_op(self, what: str) -> None:
        """Once for each class of module, with the first instance as its address."""
        frame = inspect.currentframe()
        while frame is not None:
            owner = frame.f_locals.get("self")
            if isinstance(owner, Module) and owner in self.names:
                break
            frame = frame.f_back
        kind = None if frame is None else type(owner)
        if (what, kind) not in self.reported:
            self.reported.add((what, kind))
            self.report(what if frame is None else f"{what} in {audit.address(self.names, owner)}")

    def warn_of_training(self, module: Module) -> None:
        if module.training and not self.warned:
            self.warned = True
            warnings.warn(
                "samebits.invariant computes no gradients unless it is given grad=True, and this "
                "model is in training mode. For inference, call model.eval().",
                RuntimeWarning,
                stacklevel=2,
            )

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(shared("torch", _patch_torch))
        hf_patches.patch(self.names, "attention" in self.families, undo)
        for module in self.names:
            undo.enter_context(shared(module, partial(_intercept, module)))
            blocks = _blocks_of[id(module._modules)]
            blocks.append(self)
            undo.callback(blocks.remove, self)
        kind = type(next(iter(self.names)))
        undo.enter_context(shared(("forward", kind), partial(_intercept_forward, kind)))

    def run(self, report: Callable[[str], None], call: Callable[[], Any]) -> Any:
        mode = Mode(self.families, report, self.plain_attention, self.rerun)
        with ExitStack() as stack:
            stack.callback(setattr, running, "mode", running.mode)
            running.mode = mode
            if not self.grad:  # autograd's bookkeeping only slows each of thousands of small ops
                stack.enter_context(torch.no_grad())
                stack.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            with mode:
                return call()

    def rerun(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A checkpointed part of the model, in a backward pass that may come after the block."""
        with ExitStack() as undo:
            hf_patches.patch(self.names, "attention" in self.families, undo)
            return self.run(self.report_op, partial(function, *args, **kwargs))


@contextmanager
def covering(
    model: Any,
    families: Collection[str] = FAMILIES,
    on_gap: Callable[[str], None] | None = None,
    grad: bool = False,
) -> Iterator[Coverage]:
    """`invariant`, for some op families only if asked. Without `on_gap`, it gives no warning."""
    if isinstance(model, tuple):
        with ExitStack() as stack:
            yield [stack.enter_context(covering(m, families, on_gap, grad)) for m in model][0]
        return
    if not isinstance(model, Module):
        raise UsageError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    block = _Block(model, families, on_gap or (lambda _: None), grad)
    block.warned |= on_gap is None
    block.warn_of_training(model)
    # The model itself, or the one inside a wrapper such as PEFT's or torch.compile's.
    language_models = hf_patches.instances(block.names, "generation.utils", "GenerationMixin")
    with ExitStack() as undo:
        block.install(undo)
        for gap in audit.known_gaps(language_models[:1], block.names):
            block.report(gap)
        if language_models and set(families) == set(FAMILIES):
            for gap in audit.self_test(language_models[0], lambda: block.coverage.uncovered):
                block.report(gap)
        yield block.coverage


def _intercept(module: Module, undo: ExitStack) -> None:
    # The slot that Module.compile fills. Unlike a pair of hooks it survives a KeyboardInterrupt,
    # and torch leaves it out of copies and pickles.
    attributes, slot = vars(module), "_compiled_call_impl"
    if slot in attributes:
        undo.callback(attributes.__setitem__, slot, attributes[slot])
    undo.callback(attributes.pop, slot, None)
    if (key := id(module._modules)) not in _blocks_of:
        _blocks_of[key] = []
        undo.callback(_blocks_of.pop, key)
    plain = type(module) is Linear and Linear.forward.__code__.co_filename == inspect.getfile(
        Linear
    )
    attributes[slot] = partial(_call_linear if plain else _call, module, module._call_impl)


def _call_linear(module: Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Straight to the kernel if nothing is hooked on the way. Most calls in decoding are these."""
    if len(args) == 1 and watching("matmul") and not _is_hooked(module):
        try:
            return unwatched(linear, *args, **module._parameters)
        except (TypeError, ValueError):  # the usual way reports it
            pass
    return _call(module, stock, *args, **kwargs)


def _is_hooked(module: Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(own or backward or _has_any_global_hook())


def _intercept_forward(kind: type[Module], undo: ExitStack) -> None:
    """`model.forward(x)` goes round the slot, and so does a shallow copy of the model."""
    if not inspect.isfunction(stock := inspect.getattr_static(kind, "forward")):
        return

    @wraps(stock)
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, stock, self, *args, **kwargs)

    if "forward" in vars(kind):
        undo.callback(setattr, kind, "forward", stock)
    else:
        undo.callback(delattr, kind, "forward")
    kind.forward = forward


def _call(module: Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if running.mode is not None or not (blocks := _blocks_of.get(id(module._modules))):
        return stock(*args, **kwargs)

    def report(what: str) -> None:
        for own in list(blocks):
            own.report_op(what)

    if torch.is_grad_enabled():
        blocks[-1].warn_of_training(module)
    return blocks[-1].run(report, partial(stock, *args, **kwargs))


def _patch_torch(undo: ExitStack) -> None:
    # generate compiles the model for a static cache, and a compiler would reorder sums.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    # Checkpointing runs a function again during the backward pass, and must find the same ops.
    name = "_checkpoint_without_reentrant_generator"
    stock = getattr(checkpoint, name)

    def checkpointed(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        again = function if running.mode is None else partial(running.mode.rerun, function)
        return stock(again, *args, **kwargs)

    undo.callback(setattr, checkpoint, name, stock)
    setattr(checkpoint, name, checkpointed)
