"""The `with` block: what is changed on entry, and put back on exit."""

import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module, ModuleList

from samebits._errors import UsageError
from samebits._invariant import FAMILIES, audit
from samebits._invariant.attention import fits_interface
from samebits._invariant.mode import Mode, attention_interface
from samebits._invariant.products import Transposed

_BACKENDS = ("eager", "sdpa")


class Coverage:
    """`uncovered` names what was met so far that may still depend on the schedule."""

    def __init__(self) -> None:
        self.uncovered: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Coverage(uncovered={self.uncovered!r})"


class _Call(threading.local):
    """The outermost call of a covered module that this thread is in."""

    block: "_Block | None" = None
    module: Module | None = None
    undo: ExitStack


_call = _Call()


class _Block:
    def __init__(
        self, model: Module, families: Collection[str], on_gap: Callable[[str], None]
    ) -> None:
        self.families, self.on_gap = families, on_gap
        self.names = {module: name for name, module in model.named_modules()}
        self.coverage, self.open = Coverage(), True
        self.transposed: Transposed = {}
        self.reported: set[tuple[str, type | None]] = set()
        # A model that runs on either of these keeps no secrets in its eager attention.
        self.plain_attention = any(
            getattr(module, "_supports_sdpa", False)
            or getattr(module, "_supports_flex_attn", False)
            for module in self.names
        )

    def enter(self, module: Module) -> None:
        if self.open and _call.block is None:
            _call.block, _call.module, _call.undo = self, module, ExitStack()
            _call.undo.enter_context(torch.no_grad())
            # Without gradients, autograd's bookkeeping only slows each of thousands of small ops.
            _call.undo.enter_context(torch._C._AutoDispatchBelowADInplaceOrView())
            _call.undo.enter_context(Mode(self.families, self.transposed, self.report_op))

    def leave(self, module: Module | None) -> None:
        if _call.block is self and _call.module is module:
            _call.block = _call.module = None
            _call.undo.close()

    def close(self) -> None:
        self.leave(_call.module)  # torch calls no hook after a KeyboardInterrupt
        self.open = False  # a copy of the model made in the block keeps our hooks
        self.names, self.transposed = {}, {}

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
        undo.callback(block.close)
        undo.enter_context(_shared_patches())
        if "attention" in families:
            undo.enter_context(_plain_backend(language_model))
        for module in _entrances(model):
            # Lambdas, because deepcopy would copy a bound method's whole block.
            undo.enter_context(
                module.register_forward_pre_hook(lambda own, _: block.enter(own), prepend=True)
            )
            undo.enter_context(
                module.register_forward_hook(lambda own, *_: block.leave(own), always_call=True)
            )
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


@contextmanager
def _plain_backend(model: Any) -> Iterator[None]:
    """Flash and flex attention take masks of their own kind, so they make way for the block."""
    configs = {id(m.config): m.config for m in model.modules() if hasattr(m, "config")}.values()
    plain = "sdpa" if model._supports_sdpa and not _caps_scores(model) else "eager"
    with ExitStack() as undo:
        for config in configs:
            backend = getattr(config, "_attn_implementation_internal", None)
            if backend not in (None, *_BACKENDS):
                undo.callback(setattr, config, "_attn_implementation_internal", backend)
                config._attn_implementation_internal = plain
        yield


def _caps_scores(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


_lock = threading.Lock()
_open_blocks = 0
_unpatch = ExitStack()


@contextmanager
def _shared_patches() -> Iterator[None]:
    """What is global, held while any block is open. Only calls of a covered model see a change."""
    global _open_blocks
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    with _lock:
        if not _open_blocks:
            # generate compiles the model for a static cache, and a compiler would reorder sums.
            _unpatch.enter_context(torch.compiler.set_stance("force_eager"))
            for registry, choose in (
                (ALL_ATTENTION_FUNCTIONS, _choose_attention),
                (ALL_EXPERTS_FUNCTIONS, _choose_experts),
            ):
                if hasattr(registry, "get_interface"):
                    vars(registry)["get_interface"] = partial(choose, registry.get_interface)
                    _unpatch.callback(vars(registry).pop, "get_interface")
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _unpatch.close()


def _choose_attention(choose: Callable[..., Any], backend: str, default: Any) -> Any:
    stock = choose(backend, default)
    if _call.block is None or not _call.block.plain_attention:
        return stock

    def attention(*args: Any, **kwargs: Any) -> Any:
        if fits_interface(args, kwargs):
            return attention_interface(backend, stock, *args, **kwargs)
        return stock(*args, **kwargs)

    return attention


def _choose_experts(choose: Callable[..., Any], backend: str, default: Any) -> Any:
    """The default runs one expert at a time, as plain products, and adds them in a fixed order."""
    covered = _call.block is not None and "matmul" in _call.block.families
    return default if covered else choose(backend, default)
