"""Puts correct paths and planted faults through the judge, with three kinds of evidence."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from samebits._core.errors import Unsupported
from samebits._diagnose.findings import Finding
from samebits._diagnose.judge import faults
from samebits._diagnose.judge.diagnosis import LIMITS, Judgement
from samebits._diagnose.judge.judge import judge
from samebits._diagnose.judge.oracle import PLANTED_ROWS, Oracle
from samebits._diagnose.judge.scoring import Recorded, Rows, grain_of, join, score
from samebits._diagnose.judge.storage import FP32
from samebits._hf.paths import BATCH, PATHS, Path, Text, greedy
from samebits._hf.session import attention, has_plain_cache

PROMPTS = 8
TOKENS = 48  # within one block of rows
EVIDENCE = ("tokens", "top5", "logits")

_HEADROOM = 2  # over the largest honest drift seen, since a longer test will see a larger one
_WRONG_EVERY = 16

# Logits [steps, V] for each text, given plain decoding's.
_Run = Callable[[Oracle, Sequence[Text], Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class MockEngine:
    """Computes logits and chooses tokens, either correctly or with a planted fault."""

    name: str
    honest: bool
    run: _Run
    choose: Callable[[Tensor], list[int]] | None = None  # by default, the best token


def _plain(_: Oracle, texts: Sequence[Text], decoded: Sequence[Tensor]) -> Sequence[Tensor]:
    return decoded


def _path(path: Path, backend: str | None = None) -> _Run:
    def run(oracle: Oracle, texts: Sequence[Text], _: Sequence[Tensor]) -> list[Tensor]:
        if backend == oracle.backends[0]:
            raise Unsupported(f"{backend} attention is this model's default")
        if path is PATHS["chunk"] and not has_plain_cache(oracle.model):
            raise Unsupported("transformers may drop recurrent state between chunks")
        rows: list[list[Tensor]] = [[] for _ in texts]
        with attention(oracle.model, backend or oracle.backends[0]):
            for row in path(oracle.model, texts):
                rows[row.text].append(row.logits)
        return [torch.stack(text) for text in rows]

    return run


def _planted(fault: faults.Fault, mode: Any = nullcontext) -> _Run:
    def run(oracle: Oracle, texts: Sequence[Text], _: Sequence[Tensor]) -> list[Tensor]:
        with mode():
            return [fault(oracle.model, text) for text in texts]

    return run


class _SplitK(TorchFunctionMode):
    """Rounds each half of K to the dtype before it adds the halves, which is sloppy but legal."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is linear and len(args) == 3:
            x, weight, bias = args
        elif func is torch.addmm and not kwargs:
            bias, x, weight = args[0], args[1], args[2].T
        else:
            return func(*args, **(kwargs or {}))
        half = x.shape[-1] // 2
        first = linear(x[..., :half], weight[:, :half], bias)
        return first + linear(x[..., half:], weight[:, half:])


def _wrongly_accepted(logits: Tensor) -> list[int]:
    """Accept a draft that is only the runner-up, now and then."""
    chosen = logits.argmax(1).tolist()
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
    MockEngine("split-K, rounded", True, _planted(faults.unbroken, _SplitK)),
    MockEngine("position off by one", False, _planted(faults.position_off_by_one)),
    MockEngine("rejected token kept", False, _planted(faults.rejected_token_kept)),
    MockEngine("top-left causal mask", False, _planted(faults.top_left_causal_mask)),
    MockEngine("tree sibling leak", False, _planted(faults.tree_sibling_leak)),
    MockEngine("window off by one", False, _planted(faults.window_off_by_one)),
    MockEngine("low-precision RoPE", False, _planted(faults.low_precision_rope)),
    MockEngine("wrong scale", False, _planted(faults.wrong_scale)),
    MockEngine("wrong eps", False, _planted(faults.wrong_eps)),
    MockEngine("wrong acceptance", False, _plain, _wrongly_accepted),
)


@dataclass(frozen=True)
class EngineResult:
    name: str
    honest: bool
    skipped: str | None = None
    verdicts: dict[str, str] = field(default_factory=dict)  # by evidence
    by_signature: tuple[str, ...] = ()  # evidence with which only the fault's signature showed
    ratio: float | None = None  # with full logits, as is the error
    error: float | None = None
    drift: float | None = None  # the largest change of a logit from cached decoding


@dataclass(frozen=True)
class Tolerances:
    atol: float  # between two paths' logits
    mean_error: float  # against the oracle
    margin: float  # by which a chosen token may trail the oracle's best


@dataclass(frozen=True)
class Calibration:
    model: str
    dtype: str
    oracle_dtype: str
    prompts: int
    tokens: int
    outcomes: list[EngineResult]
    tolerances: Tolerances

    @property
    def accused(self) -> list[str]:
        return [o.name for o in self.outcomes if o.honest and "fault" in o.verdicts.values()]


def calibrate(
    oracle: Oracle,
    prompts: Sequence[Sequence[int]],
    tokens: int = TOKENS,
    on_progress: Callable[[str], None] = lambda text: None,
) -> Calibration | Finding:
    """Return what the judge catches, or the reason why this oracle can judge nothing."""
    scored: dict[str, list[tuple[Rows, Rows, float]]] = defaultdict(list)
    skipped: dict[str, str] = {}
    for first in range(0, len(prompts), BATCH):  # logits are held for one batch of prompts only
        group = prompts[first : first + BATCH]
        heading = f"prompts {first + 1} to {first + len(group)} of {len(prompts)}"
        on_progress(f"{heading}: the oracle")
        runs = [list(greedy(oracle.model, prompt, tokens)) for prompt in group]
        texts = [Text(p, [token for token, _ in run]) for p, run in zip(group, runs, strict=True)]
        decoded = [torch.stack([logits for _, logits in run]) for run in runs]
        blocks = list(oracle.rescore(texts, [texts[: max(PLANTED_ROWS // tokens - first, 0)]]))
        if oracle.flaw:
            return oracle.flaw
        for engine in (engine for engine in ENGINES if engine.name not in skipped):
            on_progress(f"{heading}: {engine.name}")
            try:
                computed = engine.run(oracle, texts, decoded)
            except Unsupported as reason:
                skipped[engine.name], computed = str(reason), []
            for logits, plain, block in zip(computed, decoded, blocks, strict=False):
                values, ids = logits.float().log_softmax(1).topk(5)
                chosen = engine.choose(logits) if engine.choose else logits.argmax(1).tolist()
                forms = Recorded(values, ids, grain=grain_of(values, FP32)), logits
                top5, full = (score(form, block, first + block.number, chosen) for form in forms)
                drift = (logits.float() - plain).abs().nan_to_num(torch.finfo(torch.float16).max)
                scored[engine.name].append((top5, full, float(drift.max())))

    def judged(rows: Rows) -> Judgement:
        return judge(rows, oracle.baseline_dtype, is_moe=oracle.source.is_moe)

    def outcome(engine: MockEngine) -> EngineResult:
        if engine.name in skipped:
            return EngineResult(engine.name, engine.honest, skipped[engine.name])
        top5, full, drifts = zip(*scored[engine.name], strict=True)
        evidence = {"tokens": join(top5).tokens_only(), "top5": join(top5), "logits": join(full)}
        verdicts: dict[str, str] = {name: judged(rows).verdict for name, rows in evidence.items()}
        unaided = {n: judged(replace(r, signatures=0 * r.signatures)) for n, r in evidence.items()}
        by_signature = tuple(n for n in EVIDENCE if verdicts[n] == "fault" != unaided[n].verdict)
        whole = judged(evidence["logits"])
        figures = whole.ratio.value if whole.ratio else None, whole.error, max(drifts)
        return EngineResult(engine.name, engine.honest, None, verdicts, by_signature, *figures)

    outcomes = [outcome(engine) for engine in ENGINES]
    plain_decoding = judged(join([full for _, full, _ in scored[ENGINES[0].name]]))
    tolerances = Tolerances(
        atol=_HEADROOM * max(result.drift or 0 for result in outcomes if result.honest),
        mean_error=LIMITS[oracle.baseline_dtype][1] * (plain_decoding.baseline_error or 0),
        margin=plain_decoding.allowed_logit_gap,
    )
    names = oracle.source.name, oracle.baseline_dtype, oracle.dtype
    return Calibration(*names, len(prompts), tokens, outcomes, tolerances)
