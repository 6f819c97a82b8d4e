"""Full logits, or token ids, as .npy, .npz, .safetensors, .pt or raw float32. Nothing is run."""

import hashlib
import pickle
import re
import zipfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._core.errors import UsageError, describe
from samebits._diagnose.traces.trace import ABSURD, NOT_KNOWN, Generation, Logits, Token

MAPPED_LIMIT_GIB = 16
LOADED_LIMIT_GIB = 2  # for files that cannot be memory-mapped

HEAD_BYTES = 4096  # enough to tell the formats apart

_GARBLED = 0.1  # of random bytes, about half are no text
_BLOCK = 64
_TOKEN_KEYS = ("token_ids", "tokens", "output_ids")
_PROMPT_KEYS = ("prompt_token_ids", "prompt_ids", "input_ids")

# Opens the file anew, so that pages already read do not stay in memory.
_Opener = Callable[[], dict[str, Any]]


def array_format(head: bytes) -> str | None:
    if head.startswith(b"\x93NUMPY"):
        return "npy"
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    # Text in the wrong encoding is still mostly printable. Floats are not.
    text = head.replace(b"\0", b"").lstrip(b"\xfe\xff").decode(errors="replace")
    garbled = len(re.findall("[\x01-\x08\x0e-\x1f\ufffd]", text))
    return "raw float32" if garbled > _GARBLED * len(text) else None


def read_arrays(path: Path, kind: str, width: int | None) -> tuple[str, list[Generation]]:
    # numpy, torch, zipfile and safetensors raise many unrelated types for a damaged file.
    try:
        name, opener = _opener(path, kind, width)
        return f"{name} file", _generations(opener)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is damaged, or holds Python objects besides tensors, which are never loaded. "
            "Save a tensor, or a dict of tensors"
        ) from None
    except Exception as error:
        raise UsageError(f"cannot read {path}. {describe(error)}") from None


def _opener(path: Path, kind: str, width: int | None) -> tuple[str, _Opener]:
    _within(path.stat().st_size, LOADED_LIMIT_GIB if kind == "pickle" else MAPPED_LIMIT_GIB)
    if kind == "raw float32":
        count, spare = divmod(path.stat().st_size, 4)
        if spare:
            raise UsageError("this binary file is in no known format. If it is packed, unpack it")
        if not width or count % width:
            rows = f", which is no whole number of rows of {width:,}" if width else ""
            raise UsageError(
                f"this binary file may hold {count:,} raw float32 logits{rows}. If so, give the "
                "vocabulary's size as --width N, or convert the file to .npy"
            )
        return kind, lambda: {"logits": np.memmap(path, "<f4", "r").reshape(-1, width)}
    if kind == "npy":
        return kind, lambda: {"logits": np.load(path, mmap_mode="r", allow_pickle=False)}
    if kind == "safetensors":
        from safetensors.torch import load_file

        return kind, partial(load_file, path)
    if kind == "pickle":
        return "pt", cache(partial(_torch_file, path, mapped=False))
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    size = sum(member.file_size for member in members)
    if any(member.filename.endswith("data.pkl") for member in members):
        _within(size, MAPPED_LIMIT_GIB)
        return "pt", partial(_torch_file, path, mapped=True)
    if not all(member.filename.endswith(".npy") for member in members):
        raise UsageError("this is a zip archive, but not .npz or .pt. Unpack the trace first")
    _within(size, LOADED_LIMIT_GIB)
    with np.load(path, allow_pickle=False) as loaded:
        arrays = dict(loaded)
    return "npz", lambda: arrays


def _within(size: int, limit_gib: int) -> None:
    if size > limit_gib * 2**30:
        raise UsageError(f"it holds {size / 2**30:.1f} GiB, over the limit of {limit_gib} GiB")


def _torch_file(path: Path, mapped: bool) -> dict[str, Any]:
    import torch

    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    arrays = dict(saved) if isinstance(saved, dict) else {"logits": saved}
    steps = arrays.get("logits")
    # transformers' generate gives a tuple with one [batch, vocabulary] for each step.
    if isinstance(steps, tuple) or (
        isinstance(steps, list) and all(step.shape[:-1] in ((), (1,)) for step in steps)
    ):
        arrays["logits"] = _Steps([step.reshape(-1, step.shape[-1]) for step in steps])
    return arrays


class _Steps:
    """A list of [sequences, vocabulary] that is indexed as [sequences, steps, vocabulary]."""

    def __init__(self, steps: list[Any]) -> None:
        self.steps, self.dtype = steps, steps[0].dtype
        self.shape = (len(steps[0]), len(steps), steps[0].shape[1])

    def __getitem__(self, where: tuple[int, slice]) -> Any:
        import torch

        return torch.stack([step[where[0]] for step in self.steps[where[1]]])


def _generations(opener: _Opener) -> list[Generation]:
    arrays = opener()
    tokens, prompts = _id_lists(arrays, _TOKEN_KEYS), _id_lists(arrays, _PROMPT_KEYS)
    floats = [key for key, array in arrays.items() if _is_float(array)]
    named: list[str] = [key for key in ("logits", "logprobs") if key in floats]
    keys = named[:1] or sorted(floats, key=_natural)
    if tokens and len(keys) == 1 and _is_like(arrays[keys[0]], _first(arrays, _TOKEN_KEYS)):
        return _with_own_logprobs(arrays[keys[0]], _first(arrays, _TOKEN_KEYS), prompts)
    if not keys:
        tokens = tokens or _id_lists(arrays, tuple(arrays) if len(arrays) == 1 else ())
        if tokens is None:
            raise UsageError(f'expected "logits" or "token_ids", but it holds {list(arrays)[:8]}')
    unread = {
        key: _digest(array)
        for key, array in arrays.items()
        if re.search("log_?p|logit", key) and key not in keys and hasattr(array, "shape")
    }
    sources = [source for key in keys for source in _sequences(opener, key, arrays[key])]
    count = len(sources) if keys else len(tokens or ())
    for name, lists in (("token ids", tokens), ("prompts", prompts)):
        if lists is not None and len(lists) != count:
            raise UsageError(f"it holds {count:,} sequences, but {name} for {len(lists):,}")
    if len({logits.width for logits, _ in sources}) > 1:
        raise UsageError('its arrays differ in width. Name the one with the logits "logits"')
    found = []
    for number in range(count):
        ids, prompt = (lists[number] if lists else None for lists in (tokens, prompts))
        if keys:
            one = _with_logits(number, *sources[number], ids, prompt, "input_ids" in arrays)
            padded = getattr(_first(arrays, _TOKEN_KEYS), "shape", [0])[-1]
            found.append(_noting_spare_rows(one, max(len(one.tokens), padded), sources[number][1]))
        else:
            found.append(Generation(list(ids or ()), prompt=prompt))
    return [replace(one, unread=one.unread | unread) for one in found]


def _first(arrays: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((arrays[key] for key in keys if key in arrays), None)


def _is_like(array: Any, ids: Any) -> bool:
    return hasattr(ids, "shape") and tuple(getattr(array, "shape", ())) == tuple(ids.shape)


def _digest(array: Any) -> str:
    values = _numpy(array)
    return "nan" if np.isnan(values).any() else hashlib.sha256(values.tobytes()).hexdigest()


def _with_own_logprobs(values: Any, ids: Any, prompts: list[list[int]] | None) -> list[Generation]:
    """One logprob for each token, as RL keeps them."""
    rows = np.atleast_2d(_listed(ids)).tolist(), np.atleast_2d(_numpy(values)).tolist()
    if prompts and len(prompts) != len(rows[0]):
        raise UsageError(f"it holds {len(rows[0]):,} sequences, but prompts for {len(prompts):,}")
    found = []
    for number, row in enumerate(zip(*rows, strict=True)):
        top = [{token: value} for token, value in zip(*row, strict=True) if token >= 0]
        tokens = [token for step in top for token in step]
        found.append(Generation(tokens, top, prompt=prompts[number] if prompts else None))
    return found


def _sequences(opener: _Opener, key: str, array: Any) -> list[tuple[Logits, int]]:
    """Each sequence's logits, and its number of rows."""

    def source(shape: tuple[int, ...], pick: Callable[[Any, slice], Any]) -> tuple[Logits, int]:
        if shape[-1] < 2:
            raise UsageError(f"{key} has the shape {tuple(shape)}; the vocabulary must come last")
        return Logits(
            shape[-1], lambda start, stop: _numpy(pick(opener()[key], slice(start, stop)))
        ), shape[-2]

    if isinstance(array, list):
        return [source(one.shape, lambda a, rows, n=n: a[n][rows]) for n, one in enumerate(array)]  # type: ignore[misc]
    shape = tuple(array.shape)
    if len(shape) == 1:
        return [source((1, *shape), lambda a, rows: a[None][rows])]
    if len(shape) == 2:
        return [source(shape, lambda a, rows: a[rows])]
    if len(shape) == 3:
        return [source(shape, lambda a, rows, n=n: a[n, rows]) for n in range(shape[0])]  # type: ignore[misc]
    raise UsageError(
        f"{key} has the shape {shape}; expected [steps, vocabulary] or "
        "[sequences, steps, vocabulary]"
    )


def _with_logits(
    number: int,
    logits: Logits,
    rows: int,
    ids: list[int] | None,
    prompt: list[int] | None,
    forcible: bool,
) -> Generation:
    # One forward pass over given tokens: each row predicts the next of them.
    forced = bool(ids is None and forcible and prompt and len(prompt) == rows)
    if forced and prompt:
        ids, prompt = prompt[1:], prompt[:1]
    if ids is not None and len(ids) > rows:
        raise UsageError(f"sequence {number} has {len(ids):,} tokens but {rows:,} rows of logits")
    best: list[Token] = []
    used, masked = rows if ids is None or forced else len(ids), 0
    for start in range(0, used, _BLOCK):
        block = logits.read(start, min(start + _BLOCK, used))
        broken = ~(np.abs(block.max(1)) < ABSURD)  # -inf masks a token, but cannot mask them all
        if broken.any():
            raise UsageError(
                f"sequence {number}, step {start + int(broken.argmax())} has NaN or overflowing "
                "logits. That is no rounding: look for an overflow or a row with all keys masked"
            )
        best += block.argmax(1).tolist()
        own = zip(block, (ids or ())[start:], strict=False)
        masked += sum(token < len(row) and row[token] <= NOT_KNOWN for row, token in own)
    tokens: list[Token] = best if ids is None else list(ids)
    return Generation(tokens, logits=logits, prompt=prompt, forced=forced, nonfinite=int(masked))


def _noting_spare_rows(one: Generation, used: int, rows: int) -> Generation:
    assert one.logits is not None
    spare = [_digest(one.logits.read(at, at + _BLOCK)) for at in range(used, rows, _BLOCK)]
    return replace(one, unread={"logits after the last token": " ".join(spare)}) if spare else one


def _id_lists(arrays: dict[str, Any], keys: tuple[str, ...]) -> list[list[int]] | None:
    """Negative ids are padding."""
    key = next((key for key in keys if key in arrays), None)
    if key is None:
        return None
    rows = _listed(arrays[key])
    rows = [_listed(row) for row in rows] if rows and not isinstance(rows[0], int) else [rows]
    if not all(isinstance(row, list) and all(type(x) is int for x in row) for row in rows):
        raise UsageError(f"{key} must hold integers, as [tokens] or [sequences, tokens]")
    return [[token for token in row if token >= 0] for row in rows]


def _listed(array: Any) -> Any:
    return array.tolist() if hasattr(array, "tolist") else array


def _is_float(array: Any) -> bool:
    first = array[0] if isinstance(array, list) and array else array
    return "float" in str(getattr(first, "dtype", ""))


def _numpy(rows: Any) -> NDArray[Any]:
    if not isinstance(rows, np.ndarray):
        rows = rows.detach()
        rows = (rows if rows.element_size() > 2 else rows.float()).numpy()
    return np.array(rows, dtype=np.float64 if rows.itemsize > 4 else np.float32)


def _natural(key: str) -> list[Any]:
    """So that arr_10 comes after arr_9."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", key))]
