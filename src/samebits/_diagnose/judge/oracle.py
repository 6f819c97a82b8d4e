"""Runs the oracle, which is the model in a wider dtype, and the baseline paths in the engine's.

`Oracle.rescore` is the one loop that feeds them, for `diagnose`, `model` and `calibrate` alike.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

from samebits._core.errors import Unsupported
from samebits._core.records.environment import memory_limit
from samebits._core.suites.dtypes import dtype_name
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge.faults import KNOWN_FAULTS
from samebits._diagnose.traces.trace import BLOCK
from samebits._hf.loading import Source, load_model
from samebits._hf.paths import Text, chunk, no_cache
from samebits._hf.session import Session, attention, has_plain_cache
from samebits._hf.tracing import first_culprit, trace

PLANTED_ROWS = 384  # each known fault costs a pass, so they are planted in this many rows only

# Bounds on memory and time. A longer text, or one with more steps, goes through a cache in chunks.
_ONE_PASS, _ONE_PASS_STEPS = 2048, 512
_MEMORY_SHARE = 0.75  # for weights; the rest is for activations
# Of the spread of a row's logits: a hundred times what summing in another order moves them by.
_STEADY = {"fp32": 1e-3, "fp64": 1e-5}
_PROBE_ROWS, _PROBE_TOKENS = 4, 8
_GROUP, _K_QUANT_GROUP = 32, 256  # inputs that share a scale, in llama.cpp's Q8_0 and Q8_K

_Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Block:
    """Holds the logits [at most BLOCK, V] of consecutive steps of one text."""

    number: int  # of the text
    text: Text
    start: int
    oracle: Tensor
    baseline: list[Tensor]  # one for each attention backend
    planted: dict[str, Tensor]  # the change that each known fault makes

    @property
    def steps(self) -> slice:
        return slice(self.start, self.start + len(self.oracle))


class Oracle:
    """Holds `model` in the engine's dtype, and a wider copy. Raises Unsupported if that won't fit.

    Kernels for quantised weights also round a matmul's input. Given `inputs`, which is int8 or fp8,
    the baseline paths do so too.
    """

    def __init__(self, source: Source, model: Any, inputs: str | None = None) -> None:
        self.source, self.model, self.inputs = source, model, inputs
        self.baseline_dtype = inputs or dtype_name(model.dtype)
        self.dtype = "fp64" if model.dtype == torch.float32 else "fp32"
        self.flaw: Finding | None = None  # why it can neither accuse nor clear an engine
        # From the checkpoint, not from the rounded weights: an engine may round fewer of them.
        wide = torch.float64 if self.dtype == "fp64" else torch.float32
        self.wide = load_model(source, wide, _room_for(model, wide))
        if source.is_moe:
            self.wide.set_experts_implementation("eager")  # grouped matmul has no fp64
        # In 16 bits, eager attention rounds its scores and SDPA does not. Both are legal.
        self.backends = tuple(dict.fromkeys((model.config._attn_implementation, "eager")))

    def rescore(
        self,
        texts: Sequence[Text],
        plant_in: Sequence[Sequence[Text]] = (),
        on_progress: Callable[[str], None] = lambda text: None,
    ) -> Iterator[Block]:
        """Test the oracle, and then yield the blocks of each text.

        The known faults are planted in the first few texts of each list in `plant_in`.
        """
        if texts and not self.flaw:
            self.flaw = self._find_flaw(texts)
        planted = [text for group in plant_in for text in _first_texts(group)]
        for number, text in enumerate(texts):
            on_progress(f"rescoring text {number + 1} of {len(texts)}")
            contexts = [partial(self._baseline, backend) for backend in self.backends]
            paths = [self._pass(self.model, text, context) for context in contexts]
            for at, (oracle, *baseline) in enumerate(zip(self.logits(text), *paths, strict=True)):
                self._finite([oracle], self.dtype)
                baseline = self._finite(baseline, self.baseline_dtype)
                plant = at == 0 and text in planted
                changes = self._plant_faults(text, oracle, baseline[0]) if plant else {}
                yield Block(number, text, at * BLOCK, oracle, baseline, changes)

    def logits(self, text: Text) -> Iterator[Tensor]:
        """Yield the oracle's own logits [at most BLOCK, V], for all of a text's tokens in turn."""
        for block in self._pass(self.wide, text, partial(self._exact, "eager")):
            yield block.to(self.model.device)

    def _pass(self, model: Any, text: Text, context: _Context) -> Iterator[Tensor]:
        long = len(text.fed) > _ONE_PASS or len(text.tokens) > _ONE_PASS_STEPS
        if switch := self.source.rope_switch:
            # Rows before the switch must not share a pass, or a cache, with rows after it.
            early = text.tokens[: max(switch - len(text.prompt) + 1, 0)]
            late = Text([*text.prompt, *early], text.tokens[len(early) :])
            rows = no_cache(model, [Text(text.prompt, early), late])
        elif long and has_plain_cache(model):
            rows = chunk(model, [text], size=2 * BLOCK)
        else:
            rows = no_cache(model, [text])
        for _ in range(0, len(text.tokens), BLOCK):
            with context():
                block = torch.stack([row.logits for row in islice(rows, BLOCK)])
            yield block

    @contextmanager
    def _exact(self, backend: str) -> Iterator[None]:
        with attention(self.wide, backend), _AllFp64() if self.dtype == "fp64" else nullcontext():
            yield

    @contextmanager
    def _baseline(self, backend: str) -> Iterator[None]:
        products = _ProductsInFp32() if _slow_products(self.model) else nullcontext()
        inputs = _RoundedInputs(self.inputs) if self.inputs else nullcontext()
        with attention(self.model, backend), products, inputs:
            yield

    def _finite(self, paths: list[Tensor], dtype: str) -> list[Tensor]:
        """Replace a path that overflows with a sound one, since it would excuse any error."""
        sound = [bool(logits.amax(1).isfinite().all()) for logits in paths]
        if not any(sound):
            raise Unsupported(
                f"{self.source.name} itself gives NaN or infinite logits in {dtype}, so there is "
                "no baseline path to compare with. Use a dtype with more range"
            )
        return [x if ok else paths[sound.index(True)] for x, ok in zip(paths, sound, strict=True)]

    def _plant_faults(self, text: Text, oracle: Tensor, baseline: Tensor) -> dict[str, Tensor]:
        """Return the change that each known fault makes to the logits of a text's first block."""
        text = Text(text.prompt, text.tokens[: len(oracle)])
        limits = _ONE_PASS, self.source.position_limit, self.source.rope_switch
        if len(text.fed) >= min(filter(None, limits)):
            return {}
        # Against the same model unbroken, so that its own rounding is no part of the change.
        model, base = (
            (self.model, baseline) if self.baseline_dtype == "fp32" else (self.wide, oracle)
        )
        changes = {}
        for name, fault in KNOWN_FAULTS.items():
            try:
                changes[name] = fault(model, text).to(base.device) - base
            except Unsupported:
                continue
        return changes

    def _find_flaw(self, texts: Sequence[Text]) -> Finding | None:
        """Test that a row depends only on the tokens up to it, as the rest of the judge assumes.

        It must not move with the other rows of a batch, with the length of the pass, or with the
        attention backend. If it did, the oracle would share an engine's fault, or a faulty baseline
        path would excuse any error.
        """
        ids = max((text.fed for text in texts), key=len)
        opening, vocabulary = ids[:_PROBE_TOKENS], self.source.vocabulary
        at = len(opening) // 2
        others = [[(token + n) % vocabulary for token in opening] for n in range(_PROBE_ROWS)]
        others[0][at + 1 :] = others[1][at + 1 :]
        batches = [opening] * _PROBE_ROWS, others
        if drift := self._drift(*(self._row(rows, at) for rows in batches)):
            paths: Any = (partial(_feed, rows, at) for rows in batches)
            a, b = (trace(self.wide, path, []) for path in paths)
            culprit = first_culprit(a, b)
            where = f"{culprit.module} ({culprit.kind})" if culprit else self.source.name
            return Finding("oracle_neighbours", dtype=self.dtype, drift=drift, module=where)
        shortest = max(min(len(text.prompt) for text in texts), len(opening))
        switch = self.source.rope_switch or len(ids)
        for low, high in ((shortest, min(switch, len(ids))), (max(shortest, switch + 1), len(ids))):
            rows = (self._row([ids[:length]], low - 1) for length in (low, high))
            if low < high and (drift := self._drift(*rows)):
                return Finding("oracle_length", dtype=self.dtype, drift=drift, low=low, high=high)
        ids = ids[:_ONE_PASS]
        rows = (self._row([ids], len(ids) - 1, backend) for backend in self.backends)
        if len(self.backends) == 2 and (drift := self._drift(*rows)):
            return Finding("oracle_backends", dtype=self.dtype, drift=drift, name=self.backends[0])
        return None

    def _row(self, ids: list[list[int]], at: int, backend: str | None = None) -> Tensor:
        with self._exact(backend or self.backends[0]):
            return _feed(ids, at, self.wide)[0]

    def _drift(self, *rows: Tensor) -> float:
        """Return the largest difference of two rows, or 0 if the oracle's rounding explains it."""
        first, second = rows
        finite = first.isfinite() & second.isfinite()
        drift = float((first - second).where(finite, 0).abs().max())
        return drift if drift > _STEADY[self.dtype] * first.where(finite, 0).std() else 0.0


def _first_texts(texts: Sequence[Text]) -> Iterator[Text]:
    rows = 0
    for text in texts:
        if rows >= PLANTED_ROWS:
            return
        rows += min(len(text.tokens), BLOCK)
        yield text


def _feed(ids: list[list[int]], at: int, model: Any, _: Any = None, watch: Any = None) -> Tensor:
    """Return row `at` of each text [B, V]. Only that row goes through the head, to save memory."""
    keep = len(ids[0]) - at
    places = [[(0, n) if n <= at else None for n in range(len(ids[0]))]]
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -keep:][:, :1]):
        return Session(model, watch).feed(ids, places, keep, cached=False)[:, 0]


def _room_for(model: Any, dtype: torch.dtype) -> torch.device:
    """Find where a copy of `model` in `dtype` fits: beside it, or else on the CPU."""
    count = sum(parameter.numel() for parameter in model.parameters())
    for device in dict.fromkeys((model.device, torch.device("cpu"))):
        held = model.dtype.itemsize * (device == model.device)
        if count * (dtype.itemsize + held) < _MEMORY_SHARE * memory_limit(device):
            return device
    raise Unsupported("the model does not fit in memory in a wider dtype")


def _slow_products(model: Any) -> bool:
    """Tell whether this is a CPU on which torch has no fast matmul in the model's dtype."""
    if model.device.type != "cpu" or model.dtype == torch.float32:
        return False
    supported = f"_is_mkldnn_{dtype_name(model.dtype)}_supported"
    return not (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, supported)())


class _ProductsInFp32(TorchFunctionMode):
    """Rounds as a 16-bit matmul does: exact products, sums in fp32, and then one rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (linear, torch.addmm, torch.matmul, Tensor.matmul) and not kwargs:
            return func(*(x if x is None else x.float() for x in args)).to(args[1].dtype)
        return func(*args, **(kwargs or {}))


class _AllFp64(TorchFunctionMode):
    """Keeps norms, softmax and RoPE in fp64, which transformers would take down to fp32.

    Otherwise the oracle would share those roundings with the baseline paths, and an engine that
    rounds RoPE angles in another way would look wrong at long positions.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        keywords = {key: widened(value) for key, value in (kwargs or {}).items()}
        return (Tensor.double if func is Tensor.float else func)(*map(widened, args), **keywords)


class _RoundedInputs(TorchFunctionMode):
    """Rounds a matmul's input to int8 with a scale for each group, or to fp8 with one a token."""

    def __init__(self, inputs: str) -> None:
        super().__init__()
        self.fp8 = inputs == "fp8"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (at := 0 if func is linear else 1 if func is torch.addmm else None) is not None:
            args = (*args[:at], self._rounded(args[at]), *args[at + 1 :])
        return func(*args, **(kwargs or {}))

    def _rounded(self, x: Tensor) -> Tensor:
        width = x.shape[-1]
        group = width if self.fp8 else _GROUP if width % _K_QUANT_GROUP else _K_QUANT_GROUP
        groups = pad(x.float(), (0, -width % group)).unflatten(-1, (-1, group))
        top = torch.finfo(torch.float8_e4m3fn).max if self.fp8 else torch.iinfo(torch.int8).max
        scale = (groups.abs().amax(-1, keepdim=True) / top).clamp(min=torch.finfo().tiny)
        units = groups / scale
        units = units.to(torch.float8_e4m3fn).float() if self.fp8 else units.round()
        return (units * scale).flatten(-2)[..., :width].to(x.dtype)
