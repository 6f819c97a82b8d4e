"""The oracle, which is the model in a wider dtype, and the baseline paths that set the bar."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from samebits._core.errors import Unsupported
from samebits._core.records.environment import memory_limit
from samebits._core.suites.dtypes import dtype_name
from samebits._diagnose.judge import faults
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text, chunk, no_cache
from samebits._hf.session import attention_windows

BLOCK = 64  # rows of logits held at once
# Bounds on memory and time. A longer text, or one with more steps, goes through a cache in chunks.
_ONE_PASS, _ONE_PASS_STEPS = 2048, 512
SUSPECT_ROWS = 384  # each suspected fault costs a pass, so they are tried on this many only
_MEMORY_SHARE = 0.75  # for weights; the rest is for activations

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


@dataclass(frozen=True)
class Block:
    """Logits [at most BLOCK, V] for consecutive steps of one text."""

    text: Text
    start: int
    oracle: Tensor
    baseline: list[Tensor]  # one for each attention backend
    suspects: dict[str, Tensor]  # the change that each known fault makes


class Reference:
    """`model` in the engine's dtype, and a wider copy. Raises Unsupported if that fits nowhere."""

    def __init__(self, source: Source, model: Any) -> None:
        self.source, self.model, self.routed = source, model, is_routed(source)
        self.dtype = dtype_name(model.dtype)
        self.oracle_dtype = "fp64" if self.dtype == "fp32" else "fp32"
        # From the checkpoint, not from the rounded weights: an engine may round fewer of them.
        wide = torch.float64 if self.dtype == "fp32" else torch.float32
        self.wide = load_model(source, wide, _room_for(model, wide))
        self.wide.set_attn_implementation("eager")
        if self.routed:
            self.wide.set_experts_implementation("eager")  # grouped matmul has no fp64
        # In 16 bits, eager attention rounds its scores and SDPA does not. Both are legal.
        self.backends = tuple(dict.fromkeys((model.config._attn_implementation, "eager")))
        self.baseline_mode: Callable[[], AbstractContextManager[Any]] = nullcontext

    def oracle(self, text: Text) -> Iterator[Tensor]:
        """Logits [at most BLOCK, V], for all of the text's tokens in turn."""
        for block in _pass(self.wide, text, _AllFp64 if self.dtype == "fp32" else nullcontext):
            yield block.to(self.model.device)

    def blocks(self, text: Text, with_suspects: bool = False) -> Iterator[Block]:
        paths = [_pass(self.model, text, partial(self._baseline, b)) for b in self.backends]
        for number, (oracle, *baseline) in enumerate(zip(self.oracle(text), *paths, strict=True)):
            self._finite([oracle], self.oracle_dtype)
            baseline = self._finite(baseline, self.dtype)
            suspects = (
                self._suspects(text, oracle, baseline[0]) if with_suspects and not number else {}
            )
            yield Block(text, number * BLOCK, oracle, baseline, suspects)

    @contextmanager
    def _baseline(self, backend: str) -> Iterator[None]:
        products = _ProductsInFp32 if _slow_products(self.model) else nullcontext
        with attention(self.model, backend), products(), self.baseline_mode():
            yield

    def _finite(self, paths: list[Tensor], dtype: str) -> list[Tensor]:
        """A path that overflows would excuse any error, so a sound one stands in for it."""
        sound = [bool(logits.amax(1).isfinite().all()) for logits in paths]
        if not any(sound):
            raise Unsupported(
                f"{self.source.name} itself gives NaN or infinite logits in {dtype}, so there is "
                "no baseline path to compare with. Use a dtype with more range"
            )
        return [
            own if ok else paths[sound.index(True)] for own, ok in zip(paths, sound, strict=True)
        ]

    def _suspects(self, text: Text, oracle: Tensor, baseline: Tensor) -> dict[str, Tensor]:
        text = Text(text.prompt, text.tokens[: len(oracle)])
        if len(text.fed) > _ONE_PASS or len(text.fed) == self.source.position_limit:
            return {}
        model = self.model if self.dtype == "fp32" else self.wide
        # Against the same model unbroken, so that its own rounding is no part of the change.
        base = baseline if self.dtype == "fp32" else oracle
        changes = {}
        for name, fault in SUSPECTS.items():
            try:
                changes[name] = fault(model, text).to(base.device) - base
            except Unsupported:
                continue
        return changes


def _room_for(model: Any, dtype: torch.dtype) -> torch.device:
    """Where a copy of `model` in `dtype` fits: beside it, or else on the CPU."""
    count = sum(parameter.numel() for parameter in model.parameters())
    for device in dict.fromkeys((model.device, torch.device("cpu"))):
        held = model.dtype.itemsize * (device == model.device)
        if count * (dtype.itemsize + held) < _MEMORY_SHARE * memory_limit(device):
            return device
    raise Unsupported("the model does not fit in memory in a wider dtype")


@contextmanager
def attention(model: Any, backend: str) -> Iterator[None]:
    own = model.config._attn_implementation
    model.set_attn_implementation(backend)
    try:
        yield
    finally:
        model.set_attn_implementation(own)


def _pass(
    model: Any, text: Text, context: Callable[[], AbstractContextManager[Any]]
) -> Iterator[Tensor]:
    long = len(text.fed) > _ONE_PASS or len(text.tokens) > _ONE_PASS_STEPS
    chunked = long and has_plain_cache(model)
    rows = chunk(model, [text], size=2 * BLOCK) if chunked else no_cache(model, [text])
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


def _slow_products(model: Any) -> bool:
    """Whether this is a CPU on which torch has no fast matmul in the model's dtype."""
    if model.device.type != "cpu" or model.dtype == torch.float32:
        return False
    supported = f"_is_mkldnn_{dtype_name(model.dtype)}_supported"
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, supported)())


class _ProductsInFp32(TorchFunctionMode):
    """The roundings of a 16-bit matmul: exact products, sums in fp32, and then one rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (linear, torch.addmm, torch.matmul, Tensor.matmul) and not kwargs:
            return func(*(x if x is None else x.float() for x in args)).to(args[1].dtype)
        return func(*args, **(kwargs or {}))


class _AllFp64(TorchFunctionMode):
    """transformers takes norms, softmax and RoPE down to fp32 even in an fp64 model.

    Left so, the oracle would share those roundings with the baseline paths, and an engine that
    rounds RoPE angles in another way would look wrong at long positions.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        keywords = {key: widened(value) for key, value in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*map(widened, args), **keywords)
