"""Putting every engine through the judge of `samebits diagnose`, with three kinds of evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from samebits._core.errors import Unsupported
from samebits._diagnose.judge.calibrate.engines import ENGINES, MockEngine
from samebits._diagnose.judge.evidence import Rows, join
from samebits._diagnose.judge.judge import LIMITS, judge
from samebits._diagnose.judge.reference import SUSPECT_ROWS, Block, Reference
from samebits._diagnose.judge.scoring import Recorded, score
from samebits._diagnose.judge.storage import ulp
from samebits._hf.paths import BATCH, Text, greedy

PROMPTS = 8
TOKENS = 48  # within one block of rows
EVIDENCE = ("tokens", "top5", "logits")

_HEADROOM = 2  # over the largest honest drift seen, since a longer test will see a larger one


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


@dataclass
class _Gathered:
    top5: list[Rows] = field(default_factory=list)
    logits: list[Rows] = field(default_factory=list)
    drift: float = 0.0
    skipped: str | None = None


def calibrate(
    reference: Reference,
    prompts: Sequence[Sequence[int]],
    tokens: int = TOKENS,
    report: Callable[[str], None] = lambda text: None,
) -> Calibration:
    gathered = {engine.name: _Gathered() for engine in ENGINES}
    for first in range(0, len(prompts), BATCH):
        _try_batch(reference, prompts, first, tokens, gathered, report)

    outcomes = [_outcome(engine, gathered[engine.name], reference) for engine in ENGINES]
    plain_decoding = judge(join(gathered[ENGINES[0].name].logits), reference.dtype)
    tolerances = Tolerances(
        atol=_HEADROOM * max(one.drift or 0 for one in outcomes if one.honest),
        mean_error=LIMITS[reference.dtype][1] * (plain_decoding.baseline_error or 0),
        margin=plain_decoding.allowed_logit_gap,
    )
    names = reference.source.name, reference.dtype, reference.oracle_dtype
    return Calibration(*names, len(prompts), tokens, outcomes, tolerances)


def _try_batch(
    reference: Reference,
    prompts: Sequence[Sequence[int]],
    first: int,
    tokens: int,
    gathered: dict[str, _Gathered],
    report: Callable[[str], None],
) -> None:
    """Logits are held for one batch of prompts only."""
    group = prompts[first : first + BATCH]
    heading = f"prompts {first + 1} to {first + len(group)} of {len(prompts)}"
    report(f"{heading}: the oracle")
    runs = [list(greedy(reference.model, prompt, tokens)) for prompt in group]
    texts = [Text(p, [token for token, _ in run]) for p, run in zip(group, runs, strict=True)]
    decoded = [torch.stack([logits for _, logits in run]) for run in runs]
    blocks = [
        next(reference.blocks(text, (first + n) * tokens < SUSPECT_ROWS))
        for n, text in enumerate(texts)
    ]
    for engine in ENGINES:
        found = gathered[engine.name]
        if found.skipped:
            continue
        report(f"{heading}: {engine.name}")
        try:
            computed = engine.run(reference, texts, decoded)
        except Unsupported as reason:
            found.skipped = str(reason)
            continue
        for n, (logits, plain) in enumerate(zip(computed, decoded, strict=True)):
            _gather(found, engine, logits, blocks[n], first + n)
            drift = (logits.float() - plain).abs().nan_to_num(torch.finfo(torch.float16).max)
            found.drift = max(found.drift, float(drift.max()))


def _gather(
    found: _Gathered, engine: MockEngine, logits: Tensor, block: Block, sequence: int
) -> None:
    values, ids = logits.float().log_softmax(1).topk(5)
    grain = torch.from_numpy(ulp(values.double().cpu().numpy(), "fp32")).to(values.device)
    for rows, recorded in (
        (found.top5, Recorded(values, ids, grain=grain)),
        (found.logits, logits),
    ):
        rows.append(
            score(
                recorded,
                block.oracle,
                block.baseline,
                sequence=sequence,
                prompt_length=len(block.text.prompt),
                chosen=engine.choose(logits),
                suspects=block.suspects,
            )
        )


def _outcome(engine: MockEngine, found: _Gathered, reference: Reference) -> EngineResult:
    if found.skipped:
        return EngineResult(engine.name, engine.honest, found.skipped)
    top5, logits = join(found.top5), join(found.logits)
    evidence = dict(zip(EVIDENCE, (top5.tokens_only(), top5, logits), strict=True))

    def verdict(rows: Rows) -> str:
        return judge(rows, reference.dtype, routed=reference.routed).verdict

    verdicts = {name: verdict(rows) for name, rows in evidence.items()}
    by_signature = tuple(
        name
        for name, rows in evidence.items()
        if verdicts[name] == "fault" != verdict(replace(rows, signatures={}))
    )
    full = judge(logits, reference.dtype)
    ratio = full.ratio.value if full.ratio else None
    return EngineResult(
        engine.name, engine.honest, None, verdicts, by_signature, ratio, full.error, found.drift
    )
