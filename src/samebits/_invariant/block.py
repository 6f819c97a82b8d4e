"""The `with` block: what is changed on entry, and put back on exit."""

import inspect
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module, ModuleList

from samebits._base.errors import UsageError
from samebits._invariant import FAMILIES, Coverage, audit
from samebits._invariant.attention import fits_interface
from samebits._invariant.mode import Mode, attention_interface
from samebits._invariant.products import Transposed

_BACKENDS = ("eager", "sdpa")


class _Running(threading.local):
    block: "_Block | None" = None  # whose model this thread is in


_running = _Running()
_blocks_of: dict[Module, list["_Block"]] = {}


class _Block:
    def __init__(
        self, model: Module, families: Collection[str], on_gap: Callable[[str], None]
    ) -> None:
        self.families, self.on_gap = families, on_gap
        self.names = {module: name for name, module in model.named_modules()}
        self.coverage = Coverage()
        self.transposed: Transposed = {}
        self.reported: set[tuple[str, type | None]] = set()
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


@contextmanager
def covering(
    model: Any, families: Collection[str] = FAMILIES, on_gap: Callable[[str], None] = lambda _: None
) -> Iterator[Coverage]:
    """`invariant`, for some op families only if asked. `on_gap` hears of each thing uncovered."""
    language_model = _language_model(model)
    block = _Block(model, families, on_gap)
    with ExitStack() as undo:
        undo.enter_context(_shared("patches", _patch_transformers))
        if "attention" in families:
            undo.enter_context(_shared(("backend", model), partial(_plain_backend, language_model)))
        for module in dict.fromkeys(_entrances(model)):
            undo.enter_context(_shared(module, partial(_intercept, module)))
            _blocks_of[module].append(block)
            undo.callback(_blocks_of[module].remove, block)
        for gap in audit.known_gaps(language_model, block.names):
            block.report(gap)
        if set(families) == set(FAMILIES):
            for gap in audit.self_test(language_model, lambda: block.coverage.uncovered):
                block.report(gap)
        yield block.coverage


def _language_model(model: object) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's or torch.compile's."""
    from transformers import GenerationMixin

    for module in model.modules() if isinstance(model, Module) else ():
        if isinstance(module, GenerationMixin):
            return module
    raise UsageError(
        f"expected a transformers causal language model, not a {type(model).__name__}. "
        "Load one with AutoModelForCausalLM.from_pretrained"
    )


def _entrances(module: Module) -> Iterator[Module]:
    """The modules down to the layers. Callers such as Medusa run the trunk and the head apart."""
    yield module
    for child in module.children():
        yield from child if isinstance(child, ModuleList) else _entrances(child)


_lock = threading.Lock()
_changes: dict[Hashable, tuple[int, ExitStack]] = {}


@contextmanager
def _shared(key: Hashable, change: Callable[[ExitStack], None]) -> Iterator[None]:
    """Make a change that lasts until the last block that needs it ends, in whatever order."""
    with _lock:
        users, undo = _changes.get(key, (0, ExitStack()))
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


def _intercept(module: Module, undo: ExitStack) -> None:
    # The slot that Module.compile fills. Unlike a pair of hooks it survives a KeyboardInterrupt,
    # and torch leaves it out of copies and pickles.
    attributes, slot = vars(module), "_compiled_call_impl"
    if slot in attributes:
        undo.callback(attributes.__setitem__, slot, attributes[slot])
    undo.callback(attributes.pop, slot, None)
    undo.callback(_blocks_of.pop, module)
    _blocks_of[module] = []
    attributes[slot] = partial(_call, module)


def _call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
    if _running.block is not None or not (blocks := _blocks_of.get(module)):
        return module._call_impl(*args, **kwargs)
    block = blocks[-1]

    def report(what: str) -> None:
        for own in list(blocks):
            own.report_op(what)

    try:
        _running.block = block
        # Without gradients, autograd's bookkeeping only slows each of thousands of small ops.
        with (
            torch.no_grad(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            Mode(block.families, block.transposed, report),
        ):
            return module._call_impl(*args, **kwargs)
    finally:
        _running.block = None


def _plain_backend(model: Any, undo: ExitStack) -> None:
    """Flash and flex attention take masks of their own kind, so they make way for the block."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    for module in model.modules():
        config, slot = getattr(module, "config", None), "_attn_implementation_internal"
        if (backend := getattr(config, slot, None)) not in (None, *_BACKENDS):
            undo.callback(setattr, config, slot, backend)
            setattr(config, slot, "sdpa" if model._supports_sdpa and not capped else "eager")


def _patch_transformers(undo: ExitStack) -> None:
    """Only the calls of a covered model get another answer from these registries."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    # generate compiles the model for a static cache, and a compiler would reorder sums.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    for registry, choose in (
        (ALL_ATTENTION_FUNCTIONS, _choose_attention),
        (ALL_EXPERTS_FUNCTIONS, _choose_experts),
    ):
        if hasattr(registry, "get_interface"):
            vars(registry)["get_interface"] = partial(choose, registry.get_interface)
            undo.callback(vars(registry).pop, "get_interface")


def _choose_attention(choose: Callable[..., Any], backend: str, default: Any) -> Any:
    stock = choose(backend, default)
    if _running.block is None or not _running.block.plain_attention:
        return stock

    def attention(*args: Any, **kwargs: Any) -> Any:
        if fits_interface(args, kwargs):
            return attention_interface(backend, stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return attention


def _choose_experts(choose: Callable[..., Any], backend: str, default: Any) -> Any:
    """The default runs one expert at a time, as plain products, and adds them in a fixed order."""
    covered = _running.block is not None and "matmul" in _running.block.families
    return default if covered else choose(backend, default)
