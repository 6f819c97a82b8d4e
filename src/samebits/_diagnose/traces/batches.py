"""Unpadding a batch that a trainer or a forward pass saved, into a native line for each sequence.

Fields from JSON and from array files both come through here, so they mean the same in each.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from samebits._core.errors import UsageError
from samebits._core.files import is_chat
from samebits._diagnose.traces.arrays import digest, logits_in
from samebits._diagnose.traces.trace import BLOCK, Logits

_PROMPTS = ("prompt_token_ids", "prompt_ids", "prompts")
_OUTPUTS = ("token_ids", "tokens", "output_ids", "completion_ids", "responses", "response_ids")
_WHOLE = ("sequences", "input_ids")  # a prompt with its output, though input_ids may be the prompt
# These are 0 or negative where the model did not choose the token.
_CHOSEN = ("completion_mask", "response_mask", "action_mask", "loss_mask", "tool_mask", "labels")
_PER_TOKEN = (*_PROMPTS, *_OUTPUTS, *_WHOLE, *_CHOSEN, "attention_mask", "prompt_mask")
_LOGPROBS = re.compile(r"(?!ref|base|teacher|prompt|top)\w*log_?p(rob)?s?")
_RESCORED = re.compile(r"old|action|actor|train|per_token")  # by the trainer, not by the sampler

_Fields = dict[str, Any]


def is_batch(fields: _Fields) -> bool:
    """Tell whether these fields hold ids or logits that are not yet a plain native line."""
    names = {key for key, value in fields.items() if isinstance(value, list)}
    if not names & {*_OUTPUTS, *_WHOLE, "logits"}:
        return False
    plain = {"token_ids", "prompt_token_ids", "logprobs"}
    if any(key in (*_PER_TOKEN, "logits") or _LOGPROBS.fullmatch(key) for key in names - plain):
        return True
    ids = fields["token_ids"] + (fields["prompt_token_ids"] if "prompt_token_ids" in names else [])
    return any(isinstance(token, list) or (type(token) is int and token < 0) for token in ids)


def native_lines(fields: _Fields) -> Iterator[_Fields]:
    fields = {key: value for key, value in fields.items() if value is not None}
    logits = fields.pop("logits", [])
    if logits and not isinstance(logits[0], Logits):
        array = np.array(logits, float)
        logits = logits_in(lambda: array)
    columns = {"logits": logits} if logits else {}
    for key, value in fields.items():
        texts = key == "prompts" and not all(isinstance(row, list | int) for row in value)
        if isinstance(value, list) and key in (*_PER_TOKEN, "position_ids") and not texts:
            columns[key] = value if value and isinstance(value[0], list) else [value]
            if not all(isinstance(x, int | float) for row in columns[key] for x in row):
                raise UsageError(f"{key} must hold numbers, as [tokens] or [sequences, tokens]")
    count = len(next(iter(columns.values())))
    if uneven := [key for key, rows in columns.items() if len(rows) != count]:
        size = len(columns[uneven[0]])
        raise UsageError(f"it holds {count:,} sequences, but {uneven[0]} for {size:,}")
    for key, value in fields.items():
        listed = key not in columns and isinstance(value, list) and not is_chat(value)
        if listed and len(value) == count and (count > 1 or isinstance(value[0], list | str)):
            columns[key] = value
    for number in range(count):
        yield from _unpadded(fields | {key: rows[number] for key, rows in columns.items()})


def _unpadded(row: _Fields) -> Iterator[_Fields]:
    """Yield a line for each run of tokens that the model chose, and each set of their logprobs."""
    logits: Logits | None = row.pop("logits", None)
    names = [key for key in row if _LOGPROBS.fullmatch(key) and isinstance(row[key], list)]
    # The first set of the sampler's logprobs, and the first of the trainer's.
    sets = {bool(_RESCORED.match(key)): key for key in names[::-1]}
    per_step = {key: row.pop(key) for key in (*sets.values(), "top_logprobs") if row.get(key)}
    masks = {key: row.pop(key) for key in _CHOSEN if isinstance(row.get(key), list)}
    ids, start, given = _ids(row, logits, [*map(len, (per_step | masks).values())])

    def aligned(key: str, values: list[Any], filler: Any) -> list[Any]:
        """Line values up with the last ids, as every trainer does."""
        if len(values) not in (len(ids) - start, len(ids) - 1, len(ids)):
            raise UsageError(f"{key} has {len(values):,} entries for {len(ids) - start:,} tokens")
        return [filler] * (len(ids) - len(values)) + values

    real, chosen = np.array(ids) >= 0, np.arange(len(ids)) >= start
    for key in (key for key in ("prompt_mask", "attention_mask") if isinstance(row.get(key), list)):
        mask = row.pop(key)
        mask += [1] * (len(ids) - start) * (len(mask) == start)
        real &= np.array(aligned(key, mask, 1), bool)
    for key, mask in masks.items():
        chosen &= np.array(aligned(key, mask, 1)) >= (0 if key == "labels" else 1)
    per_step = {key: aligned(key, values, None) for key, values in per_step.items()}
    # One forward pass has a row for each id, which predicts the next.
    one_pass = logits and start and len(ids) - start != logits.count in (len(ids), len(ids) - 1)
    if logits and not one_pass and (needed := (real & chosen)[start + logits.count :]).any():
        steps = logits.count + int(needed.sum())
        raise UsageError(f"a sequence has {steps:,} tokens but {logits.count:,} rows of logits")

    # Any other list of flags, with one for each token, may be a mask too.
    sizes = {len(ids) - start, len(ids) - 1, len(ids)} - {0, 1}
    flags = (key for key, x in row.items() if isinstance(x, list) and len(x) in sizes)
    row["unused"] = [
        key for key in flags if all(isinstance(x, int) and 0 <= x <= 1 for x in row[key])
    ]

    for context, run in _runs(row, np.flatnonzero(real).tolist(), chosen, start):
        line = row | {"token_ids": [ids[at] for at in run], "forced": given or bool(one_pass)}
        line |= {"prompt_token_ids": [ids[at] for at in context]} if context else {}
        if logits and run:
            rows = [*context[-1:], *run] if one_pass else [at - start for at in run]
            spare = rows[len(run) :] if one_pass else range(len(ids) - start, logits.count)
            line["logits"] = _picked(logits, np.array(rows[: len(run)]))
            spare_rows = [logits.read(at, at + 1) for at in spare if at < logits.count]
            line["logits after the last token"] = digest(spare_rows)
        picked = {key: [values[at] for at in run] for key, values in per_step.items()}
        line["top_logprobs"] = picked.get("top_logprobs")
        for rescored, key in sorted(sets.items()):
            side = key if len(sets) > 1 else None
            forced = line["forced"] or rescored
            yield line | {"logprobs": picked.get(key), "side": side, "forced": forced}
        if not sets:
            yield line


def _ids(row: _Fields, logits: Logits | None, lengths: list[int]) -> tuple[list[int], int, bool]:
    """Return all ids of a row, where its output starts, and whether that was given to the model."""

    def taken(keys: tuple[str, ...]) -> tuple[str | None, list[int]]:
        key = next((key for key in keys if isinstance(row.get(key), list)), None)
        ids = row.pop(key) if key else []
        if not all(type(token) is int for token in ids):
            raise UsageError(f"{key} must hold integers, as [tokens] or [sequences, tokens]")
        return key, ids

    if isinstance(row.get("prompts"), str) or is_chat(row.get("prompts")):
        row["prompt"] = row.pop("prompts")
    (_, prompt), (output_key, output), (whole_key, whole) = map(taken, (_PROMPTS, _OUTPUTS, _WHOLE))
    prompt = prompt or taken(_WHOLE)[1]  # generate's input_ids, beside its sequences
    if output_key:
        start = len(whole) - len(output)
        native = output_key == "token_ids" and whole_key == "input_ids" and not prompt
        if start > 0 and whole[start:] == output and not native:
            return whole, start, False
        return [*(prompt or whole), *output], len(prompt or whole), False
    if logits and whole_key != "sequences" and len(whole) - logits.count not in (0, 1):
        blocks = (logits.read(at, at + BLOCK) for at in range(0, logits.count, BLOCK))
        best = [token for block in blocks for token in block.argmax(1).tolist()]
        return [*(prompt or whole), *best], len(prompt or whole), False
    lengths += [logits.count] if logits else []
    start = len(prompt) or (max(len(whole) - min(lengths), 1) if lengths else 0)
    return whole, start, start == 1 and whole_key == "input_ids"


def _runs(row: _Fields, real: list[int], chosen: Any, start: int) -> list[tuple[list[int], ...]]:
    """Group places into runs of chosen tokens, each with its context: a turn, or a document."""
    positions = row.get("position_ids")
    if not (isinstance(positions, list) and len(positions) == len(chosen)):
        positions = None
    runs: list[tuple[list[int], ...]] = []
    context: list[int] = []
    in_order = positions is not None
    for at in real:
        if positions and positions[at] == 0:
            context = []
        in_order = in_order and positions is not None and positions[at] == len(context)
        if chosen[at] and (context or not start):
            if not runs or runs[-1][1][-1:] != context[-1:]:
                if context and not start:
                    raise UsageError("a mask with gaps needs the prompt's ids beside it")
                runs.append((context.copy(), []))
            runs[-1][1].append(at)
        context.append(at)
    if in_order:
        del row["position_ids"]
    return runs or [(context, [])]


def _picked(logits: Logits, rows: Any) -> Logits:
    def read(start: int, stop: int) -> Any:
        part = rows[start:stop]
        return logits.read(int(part[0]), int(part[-1]) + 1)[part - part[0]]

    return Logits(len(rows), logits.width, read)
