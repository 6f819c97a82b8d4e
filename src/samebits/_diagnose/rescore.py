"""Feeding a trace's own tokens to the oracle and to baseline paths, a block of rows at a time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits._diagnose.choices import TEMPERATURES, Choices
from samebits._diagnose.evidence import Floats, Rows, join
from samebits._diagnose.reference import BLOCK, Block, Reference
from samebits._diagnose.resolve import end_tokens
from samebits._diagnose.scoring import Recorded, kept, score
from samebits._diagnose.storage import Storage, storage_of
from samebits._diagnose.temperature import fit_reading
from samebits._hf.paths import Text
from samebits._traces.trace import Generation, Trace

SUSPECT_ROWS = 384  # each suspected fault costs a pass, so they are tried on this many only
_FIT_ROWS = 48


def _normalisers(oracle: Tensor) -> Floats:
    gaps = (oracle - oracle.amax(1, keepdim=True)).float()
    # Clamped, because exp is slow where its result is subnormal.
    sums = [(gaps / t).clamp_(min=-80).exp_().sum(1) for t in TEMPERATURES.tolist()]
    return kept(torch.stack(sums, 1).log())


def _leaders(block: Block) -> tuple[Floats, list[int], list[int]]:
    """Each row's leading logit gaps, its best token, and its best that is no repeat."""
    best, ids = block.oracle.double().topk(5)
    fresh, fed = block.oracle.clone(), torch.tensor(block.text.fed, device=block.oracle.device)
    for row in range(len(fresh)):
        fresh[row, fed[: len(block.text.prompt) + block.start + row]] = -torch.inf
    return kept(best[:, :1] - best), ids[:, 0].tolist(), fresh.argmax(1).tolist()


@dataclass
class Evidence:
    """The evidence on one engine so far."""

    ends: Collection[int] = ()
    temperature: float = 1.0
    raw: bool = False
    suppressed_ends: int = 0
    twins: dict[int, int] = field(
        default_factory=dict
    )  # sequence -> the earlier one that it repeats
    _parts: dict[tuple[int, int], tuple[Rows, Choices]] = field(default_factory=dict)

    def add(self, block: Block, recorded: Recorded, sequence: int, chosen: Sequence[int]) -> None:
        rows = score(
            replace(recorded, temperature=self.temperature, raw=self.raw),
            block.oracle,
            block.baseline,
            sequence=sequence,
            prompt_length=len(block.text.prompt),
            first_step=block.start,
            chosen=chosen,
            suspects=block.suspects,
        )
        leaders, best, fresh = _leaders(block)
        for row, (wanted, token) in enumerate(zip(best, chosen, strict=True)):
            # A minimum length or ignore_eos passes over end-of-text on purpose.
            far = rows.logit_gap[row] > 6 * rows.scale.mean()
            if far and wanted in self.ends and token not in self.ends:
                others = block.oracle[row].clone()
                others[list(self.ends)] = -torch.inf
                rows.logit_gap[row] = float(others.max() - others[token])
                self.suppressed_ends += 1
        values = recorded.values.nan_to_num(-torch.inf, neginf=-torch.inf)
        ids = torch.arange(values.shape[1]) if recorded.ids is None else recorded.ids
        is_chosen = ids.to(values.device) == torch.tensor(chosen, device=values.device)[:, None]
        own = values.where(is_chosen, -torch.inf).amax(1)
        choices = Choices(
            _normalisers(block.oracle),
            leaders,
            ranked=kept(recorded.counts) > 1,
            off_top=kept(own) < kept(values.amax(1)),
            avoids_repeat=(np.array(chosen) == fresh) & (np.array(best) != fresh),
        )
        self._parts[sequence, block.start] = rows, choices

    def total(self) -> tuple[Rows, Choices]:
        parts = [self._parts[key] for key in sorted(self._parts)]
        columns: dict[str, Any] = {
            column.name: np.concatenate([getattr(choices, column.name) for _, choices in parts])
            for column in fields(Choices)
        }
        return join([rows for rows, _ in parts]), Choices(**columns)


def rescore(
    traces: Sequence[Trace], reference: Reference, report: Callable[[str], None]
) -> list[Evidence]:
    """A text that several sequences share runs once. An exact repeat is no further evidence."""
    evidences = [_start(trace, reference) for trace in traces]
    storages = [storage_of(trace) for trace in traces]
    sharing: dict[tuple[tuple[Any, ...], ...], list[tuple[int, int]]] = {}
    for side, trace in enumerate(traces):
        for number, one in enumerate(trace.generations):
            members = sharing.setdefault((tuple(one.prompt or ()), tuple(one.tokens)), [])
            twins = (n for s, n in members if s == side and _repeats(one, trace.generations[n]))
            if (twin := next(twins, None)) is not None:
                evidences[side].twins[number] = twin
            elif one.tokens:
                members.append((side, number))
    tried = [0] * len(traces)
    for done, ((prompt, tokens), members) in enumerate(sharing.items()):
        if not members:
            continue
        report(f"rescoring text {done + 1} of {len(sharing)}")
        valued = [side for side, n in members if _has_values(traces[side].generations[n])]
        with_suspects = any(tried[side] < SUSPECT_ROWS for side in valued)
        for side in valued:
            tried[side] += min(len(tokens), BLOCK)
        for block in reference.blocks(Text(prompt, tokens), with_suspects):
            stop = block.start + len(block.oracle)
            for side, number in members:
                recorded = _recorded(traces[side].generations[number], block.start, block.oracle)
                recorded = _stored(recorded, storages[side], reference.dtype, evidences[side].raw)
                evidences[side].add(block, recorded, number, tokens[block.start : stop])
    return evidences


def _start(trace: Trace, reference: Reference) -> Evidence:
    ends, blocks, rows = end_tokens(reference.source), [], 0
    for one in trace.generations:
        if rows < _FIT_ROWS and one.tokens and _has_values(one):
            text: Any = Text(one.prompt, one.tokens[:_FIT_ROWS])  # type: ignore[arg-type]
            oracle = next(reference.oracle(text))
            blocks.append((_recorded(one, 0, oracle), oracle))
            rows += int((blocks[-1][0].counts > 0).sum())
    temperature, raw = fit_reading(blocks) if rows >= 4 else (1.0, False)
    return Evidence(ends, temperature, raw)


def _has_values(one: Generation) -> bool:
    return bool(one.logits or one.top)


def _repeats(one: Generation, other: Generation) -> bool:
    if one.logits and other.logits:
        last = len(one.tokens) - 1, len(one.tokens)
        return np.array_equal(one.logits.read(*last), other.logits.read(*last))
    return one.top == other.top


def _recorded(one: Generation, start: int, oracle: Tensor) -> Recorded:
    count, width = oracle.shape
    if one.logits:
        rows = torch.from_numpy(one.logits.read(start, start + count)[:, :width])
        rows = torch.nn.functional.pad(rows, (0, width - rows.shape[1]), value=-torch.inf)
        # Some engines mask a token with a huge finite number.
        return Recorded(rows.where(rows > -9999, -torch.inf).to(oracle.device))
    steps = one.top[start : start + count] if one.top else [{}] * count
    most = max(1, *map(len, steps))
    ids = [[*step, *[0] * (most - len(step))] for step in steps]
    values = [[*step.values(), *[-torch.inf] * (most - len(step))] for step in steps]
    return Recorded(
        torch.tensor(values, dtype=torch.float64, device=oracle.device),
        torch.tensor(ids, device=oracle.device),
    )


def _stored(recorded: Recorded, storage: Storage, dtype: str, raw: bool) -> Recorded:
    if raw and storage.name == dtype:
        return recorded  # baseline paths' logits have been through the same rounding
    present = recorded.values.isfinite()
    spacing = storage.spacing(recorded.values.where(present, 1).double().cpu().numpy())
    grain = torch.from_numpy(spacing).to(present.device) * present
    return replace(recorded, grain=grain, coarse=storage.name not in (dtype, "fp32"))
