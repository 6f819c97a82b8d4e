"""The model in a wider dtype, and the baseline paths that an engine is measured against."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from samebits._base.errors import Unsupported
from samebits._diagnose import faults
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text, chunk, no_cache
from samebits._hf.session import attention_windows

BLOCK = 64  # rows of logits held at once
_ONE_PASS = 512  # longer texts go in chunks, to bound the attention scores held at once

SUSPECTS: dict[str, faults.Fault] = {
    "a position off by one": faults.position_off_by_one,
    "low-precision RoPE": faults.low_precision_rope,
    "a wrong attention scale": faults.wrong_scale,
    "a wrong norm eps": faults.wrong_eps,
}
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def is_routed(source: Source) -> bool:
    """Whether the model is a mixture of experts."""
    counts = (getattr(source.text_config, key, None) for key in _EXPERT_KEYS)
    return any(isinstance(count, int) and count > 1 for count in counts)


class Reference:
    """Holds the model twice: in the engine's dtype, and wider."""

    def __init__(self, source: Source, dtype: str, device: object | None = None) -> None:
        self.source, self.dtype, self.routed = source, dtype, is_routed(source)
        self.oracle_dtype = "fp64" if dtype == "fp32" else "fp32"
        # From the checkpoint, not from the rounded weights: an engine may round fewer of them.
        self.wide = load_model(source, torch.float64 if dtype == "fp32" else "fp32", device)
        self.model = load_model(source, dtype, device)
        self.wide.set_attn_implementation("eager")
        if self.routed:
            self.wide.set_experts_implementation("eager")  # grouped matmul has no fp64
        self.backends = tuple(dict.fromkeys((self.model.config._attn_implementation, "eager")))

    def oracle(self, text: Text) -> Iterator[Tensor]:
        """Logits [at most BLOCK, V], for all of the text's tokens in turn."""
        return _blocks(self.wide, text, AllFp64 if self.dtype == "fp32" else nullcontext)

    def baseline(self, text: Text) -> list[Iterator[Tensor]]:
        """The same in the engine's dtype, once for each attention backend."""
        return [_blocks(self.model, text, self.backend(name)) for name in self.backends]

    def backend(self, name: str) -> Callable[[], AbstractContextManager[None]]:
        @contextmanager
        def selected() -> Iterator[None]:
            self.model.set_attn_implementation(name)
            try:
                yield
            finally:
                self.model.set_attn_implementation(self.backends[0])

        return selected

    def suspects(self, text: Text, oracle: Tensor) -> dict[str, Tensor]:
        """The change that each suspected fault makes to `oracle`, the text's first block."""
        text = Text(text.prompt, text.tokens[: len(oracle)])
        if len(text.fed) > 4 * _ONE_PASS or len(text.fed) == self.source.position_limit:
            return {}
        model = self.model if self.dtype == "fp32" else self.wide
        # Against the same model unbroken, so that its own rounding is no part of the change.
        base = faults.unbroken(model, text) if self.dtype == "fp32" else oracle
        changes = {}
        for name, fault in SUSPECTS.items():
            try:
                changes[name] = fault(model, text) - base
            except Unsupported:
                continue
        return changes


def _blocks(
    model: Any, text: Text, context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[Tensor]:
    long = len(text.fed) > _ONE_PASS and has_plain_cache(model)
    rows = chunk(model, [text], size=2 * BLOCK) if long else no_cache(model, [text])
    for _ in range(0, len(text.tokens), BLOCK):
        with context():
            block = torch.stack([row.logits for row in islice(rows, BLOCK)])
        yield block


def has_plain_cache(model: Any) -> bool:
    try:
        attention_windows(model)
    except Unsupported:
        return False
    return True


class AllFp64(TorchFunctionMode):
    """transformers takes norms, softmax and RoPE down to fp32 even in an fp64 model.

    Left so, the oracle would share those roundings with the baseline paths, and an engine that
    rounds RoPE angles in another way would look wrong at long positions.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        keywords = {key: widened(value) for key, value in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*map(widened, args), **keywords)
