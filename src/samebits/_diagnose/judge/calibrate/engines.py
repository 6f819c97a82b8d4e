"""The engines that calibration puts on trial: baseline paths, and paths with a planted fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from samebits._core.errors import Unsupported
from samebits._diagnose.judge import faults
from samebits._diagnose.judge.reference import Reference, attention, has_plain_cache
from samebits._hf.paths import PATHS, Path, Text

_WRONG_EVERY = 16

# Logits [steps, V] for each text, given plain decoding's.
_Run = Callable[[Reference, Sequence[Text], Sequence[Tensor]], Sequence[Tensor]]


def _best(logits: Tensor) -> list[int]:
    return logits.argmax(1).tolist()


@dataclass(frozen=True)
class MockEngine:
    name: str
    honest: bool
    run: _Run
    choose: Callable[[Tensor], list[int]] = _best


def _plain(_: Reference, texts: Sequence[Text], decoded: Sequence[Tensor]) -> Sequence[Tensor]:
    return decoded


def _path(path: Path, backend: str | None = None) -> _Run:
    def run(reference: Reference, texts: Sequence[Text], _: Sequence[Tensor]) -> list[Tensor]:
        if backend == reference.backends[0]:
            raise Unsupported(f"{backend} attention is this model's default")
        if path is PATHS["chunk"] and not has_plain_cache(reference.model):
            raise Unsupported("transformers may drop recurrent state between chunks")
        rows: list[list[Tensor]] = [[] for _ in texts]
        with attention(reference.model, backend or reference.backends[0]):
            for row in path(reference.model, texts):
                rows[row.text].append(row.logits)
        return [torch.stack(text) for text in rows]

    return run


def _each(fault: faults.Fault) -> _Run:
    return lambda reference, texts, _: [fault(reference.model, text) for text in texts]


def _split_k(model: Any, text: Text) -> Tensor:
    with _SplitK():
        return faults.unbroken(model, text)


class _SplitK(TorchFunctionMode):
    """Sloppy but legal: each half of K is rounded to the dtype before the halves are added."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and len(args) == 3:
            x, weight, bias = args
        elif func is torch.addmm and not kwargs:
            bias, x, weight = args[0], args[1], args[2].T
        else:
            return func(*args, **(kwargs or {}))
        half = x.shape[-1] // 2
        return linear(x[..., :half], weight[:, :half], bias) + linear(
            x[..., half:], weight[:, half:]
        )


def _wrongly_accepted(logits: Tensor) -> list[int]:
    """Now and then the draft is the runner-up, and is accepted."""
    chosen = _best(logits)
    for step in range(faults.FIRST_DRAFT_STEP, len(chosen), _WRONG_EVERY):
        chosen[step] = next(t for t in logits[step].topk(2).indices.tolist() if t != chosen[step])
    return chosen


ENGINES = (
    MockEngine("cached decoding", True, _plain),
    MockEngine("no cache", True, _path(PATHS["cache"])),
    MockEngine("chunked prefill", True, _path(PATHS["chunk"])),
    MockEngine("left-padded batch", True, _path(PATHS["batch"])),
    MockEngine("chain of drafts", True, _path(PATHS["chain"])),
    MockEngine("tree of drafts", True, _path(PATHS["tree"])),
    MockEngine("eager attention", True, _path(PATHS["chunk"], "eager")),
    MockEngine("split-K, rounded", True, _each(_split_k)),
    MockEngine("position off by one", False, _each(faults.position_off_by_one)),
    MockEngine("rejected token kept", False, _each(faults.rejected_token_kept)),
    MockEngine("top-left causal mask", False, _each(faults.top_left_causal_mask)),
    MockEngine("tree sibling leak", False, _each(faults.tree_sibling_leak)),
    MockEngine("window off by one", False, _each(faults.window_off_by_one)),
    MockEngine("low-precision RoPE", False, _each(faults.low_precision_rope)),
    MockEngine("wrong scale", False, _each(faults.wrong_scale)),
    MockEngine("wrong eps", False, _each(faults.wrong_eps)),
    MockEngine("wrong acceptance", False, _plain, _wrongly_accepted),
)
