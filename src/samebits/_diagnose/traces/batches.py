"""Splits a padded batch from a trainer or a forward pass into one line of ids for each sequence.

Fields from JSON and from array files both come through here, so they mean the same in each. Nothing
depends on the order of the keys, which safetensors does not keep.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._core.errors import UsageError
from samebits._core.files import is_chat
from samebits._diagnose.traces.arrays import digest, holds_numbers
from samebits._diagnose.traces.trace import BLOCK, Logits

_PROMPTS = ("prompt_token_ids", "prompt_ids", "prompts")
_OUTPUTS = ("token_ids", "tokens", "output_ids", "completion_ids", "responses", "response_ids")
_WHOLE = ("sequences", "input_ids")  # a prompt with its output, though input_ids may be the prompt
_ATTENDED = ("prompt_mask", "attention_mask")
# These are 0, or for labels negative, where the model did not choose the token.
_CHOSEN = ("completion_mask", "response_mask", "action_mask", "loss_mask", "tool_mask", "labels")
_PER_TOKEN = (*_PROMPTS, *_OUTPUTS, *_WHOLE, *_ATTENDED, *_CHOSEN)

# The names of the sampler's logprobs, of the trainer's, and of those that could be either.
# Any other, such as a reference model's, is reported as not judged.
_SAMPLER, _TRAINER, _EITHER = (
    re.compile(rf"{prefix}log_?p(rob)?s?")
    for prefix in (
        r"(rollout|sampl|generat|inference|behavio|engine|vllm|sglang)\w*",
        r"(old|prev|action|actor|train|per_token)\w*",
        r"((token|output|response|completion)_)?",
    )
)

_Fields = dict[str, Any]


def is_batch(fields: _Fields) -> bool:
    """Tell whether these fields are a padded batch, or logits, and not one plain sequence."""
    lists = {key for key, value in fields.items() if isinstance(value, list)}
    if not lists & {*_OUTPUTS, *_WHOLE, "logits"}:
        return False
    known = {*_PER_TOKEN, "logits", *_logprob_keys(fields)}
    if lists & known - {"token_ids", "prompt_token_ids", "logprobs"}:
        return True
    ids = fields["token_ids"] + (fields["prompt_token_ids"] if "prompt_token_ids" in lists else [])
    return any(isinstance(token, list) or (type(token) is int and token < 0) for token in ids)


def native_lines(fields: _Fields) -> Iterator[_Fields]:
    """Split a batch into its rows, and unpad each."""
    fields = {key: value for key, value in fields.items() if value is not None}
    # In OpenRLHF the prompts are texts, and the labels are the answers that earn a reward.
    for key, meaning in (("prompts", "prompt"), ("labels", "answer")):
        if key in fields and not holds_numbers(fields[key]):
            fields[meaning] = fields.pop(key)
    columns = {"logits": fields["logits"]} if fields.get("logits") else {}
    for key in (*_PER_TOKEN, "position_ids"):
        if isinstance(value := fields.get(key), list):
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


def _logprob_keys(row: _Fields) -> dict[str, bool]:
    """Return the one or two sets of logprobs to judge, and whether each is the trainer's."""
    keys = [key for key in row if isinstance(row[key], list)]
    keys.sort(key=lambda key: (not key.startswith("old"), key))  # the weights that sampled
    sampler, trainer, either = (
        next(filter(pattern.fullmatch, keys), None) for pattern in (_SAMPLER, _TRAINER, _EITHER)
    )
    sides = (sampler, trainer or either) if sampler else (either, trainer)
    return {key: bool(side) for side, key in enumerate(sides) if key}


def _unpadded(row: _Fields) -> Iterator[_Fields]:
    """Yield a line for each run of tokens that the model chose, and each set of their logprobs."""
    logits: Logits | None = row.pop("logits", None) or None
    logprob_keys = _logprob_keys(row)
    per_step = {key: row.pop(key) for key in (*logprob_keys, "top_logprobs") if row.get(key)}
    lengths = [len(row[key]) for key in _CHOSEN if isinstance(row.get(key), list)]
    ids, start, given = _take_ids(row, logits, [*lengths, *map(len, per_step.values())])
    attended, chosen = _take_masks(row, ids, start)
    per_step = {key: _aligned(key, values, len(ids), start) for key, values in per_step.items()}
    # One forward pass has a row for each id, which predicts the next.
    count = logits.count if logits else None
    one_pass = start > 0 and count in (len(ids), len(ids) - 1) and count != len(ids) - start
    if logits and not one_pass and (needed := (attended & chosen)[start + logits.count :]).any():
        steps = logits.count + int(needed.sum())
        raise UsageError(f"a sequence has {steps:,} tokens but {logits.count:,} rows of logits")

    # Any other list of flags, with one for each token, may be a mask too.
    sizes = {len(ids) - start, len(ids) - 1, len(ids)} - {0, 1}
    lists = (key for key, value in row.items() if isinstance(value, list) and len(value) in sizes)
    row["unused"] = sorted(
        key for key in lists if all(isinstance(x, int) and 0 <= x <= 1 for x in row[key])
    )

    for context, run in _runs(row, np.flatnonzero(attended).tolist(), chosen, start):
        line = row | {"token_ids": [ids[at] for at in run], "forced": given or one_pass}
        line |= {"prompt_token_ids": [ids[at] for at in context]} if context else {}
        if logits and run:
            rows = [*context[-1:], *run] if one_pass else [at - start for at in run]
            spare = rows[len(run) :] if one_pass else range(len(ids) - start, logits.count)
            line["logits"] = _picked(logits, np.array(rows[: len(run)]))
            spare_rows = [logits.read(at, at + 1) for at in spare if at < logits.count]
            line["spare_logits"] = digest(spare_rows)
        picked = {key: [values[at] for at in run] for key, values in per_step.items()}
        line["top_logprobs"] = picked.get("top_logprobs")
        for key, rescored in logprob_keys.items():
            side = key if len(logprob_keys) > 1 else None
            forced = line["forced"] or rescored
            yield line | {"logprobs": picked.get(key), "side": side, "forced": forced}
        if not logprob_keys:
            yield line


def _aligned(key: str, values: list[Any], total: int, start: int, filler: Any = None) -> list[Any]:
    """Pad a list of values on the left to one for each id, since trainers align them at the end."""
    if len(values) not in (total - start, total - 1, total):
        raise UsageError(f"{key} has {len(values):,} entries for {total - start:,} tokens")
    return [filler] * (total - len(values)) + values


def _take_ids(
    row: _Fields, logits: Logits | None, lengths: list[int]
) -> tuple[list[int], int, bool]:
    """Return all ids of a row, where its output starts, and whether that was given to the model.

    `lengths` are those of the fields that have an entry for each output token.
    """

    def take(keys: tuple[str, ...]) -> tuple[str | None, list[int]]:
        key = next((key for key in keys if isinstance(row.get(key), list)), None)
        ids = row.pop(key) if key else []
        if not all(type(token) is int for token in ids):
            raise UsageError(f"{key} must hold integers, as [tokens] or [sequences, tokens]")
        return key, ids

    (_, prompt), (output_key, output), (whole_key, whole) = map(take, (_PROMPTS, _OUTPUTS, _WHOLE))
    prompt = prompt or take(_WHOLE)[1]  # generate's input_ids, beside its sequences
    if output_key:
        start = len(whole) - len(output)
        native = output_key == "token_ids" and whole_key == "input_ids" and not prompt
        if start > 0 and whole[start:] == output and not native:
            return whole, start, False
        if prompt and whole and whole != prompt:
            raise UsageError(f"{whole_key} is not the prompt followed by {output_key}")
        return [*(prompt or whole), *output], len(prompt or whole), False
    if logits and whole_key != "sequences" and len(whole) - logits.count not in (0, 1):
        blocks = (logits.read(at, at + BLOCK) for at in range(0, logits.count, BLOCK))
        best = [token for block in blocks for token in block.argmax(1).tolist()]
        return [*(prompt or whole), *best], len(prompt or whole), False
    lengths += [logits.count] if logits else []
    start = len(prompt) or (max(len(whole) - min(lengths), 1) if lengths else 0)
    return whole, start, start == 1 and whole_key == "input_ids"


def _take_masks(row: _Fields, ids: list[int], start: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return which ids the model saw, and which of them it chose."""
    attended, chosen = np.array(ids) >= 0, np.arange(len(ids)) >= start
    for key in (key for key in (*_ATTENDED, *_CHOSEN) if isinstance(row.get(key), list)):
        values = row.pop(key)
        if key in _ATTENDED and len(values) == start:  # it covers only the prompt
            values = values + [1] * (len(ids) - start)
        mask = np.array(_aligned(key, values, len(ids), start, -1 if key == "labels" else 1))
        if key == "labels":
            if ((mask >= 0) & (mask != ids))[1:].any():
                raise UsageError("labels must repeat the ids, unshifted, or else be negative")
            chosen &= mask >= 0
        elif key in _CHOSEN:
            chosen &= mask > 0
        elif np.isin(mask, (0, 1)).all():
            attended &= mask == 1
        else:  # such as an additive mask, or one that numbers the documents in a packed row
            raise UsageError(
                f"{key} must be 1 for a token and 0 for padding. Give packed rows as position_ids"
            )
    return attended, chosen


def _runs(
    row: _Fields, attended: list[int], chosen: NDArray[Any], start: int
) -> list[tuple[list[int], list[int]]]:
    """Group the chosen places into runs, such as turns or documents, each with its context.

    `position_ids` leave the row if they only count the tokens, and otherwise stay as not applied.
    """
    positions = row.get("position_ids")
    if not (isinstance(positions, list) and len(positions) == len(chosen)):
        positions = None
    runs: list[tuple[list[int], list[int]]] = []
    context: list[int] = []
    in_order = positions is not None
    for at in attended:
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


def _picked(logits: Logits, rows: NDArray[Any]) -> Logits:
    def read(start: int, stop: int) -> Any:
        part = rows[start:stop]
        return logits.read(int(part[0]), int(part[-1]) + 1)[part - part[0]]

    return Logits(len(rows), logits.width, read)
