"""Reads .npy, .npz, .safetensors, .pt and raw float32 files into the fields that JSON would give.

Logits stay in their file until they are needed. Nothing in a file is run.
"""

import hashlib
import math
import pickle
import re
import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits._core.errors import UsageError, describe
from samebits._diagnose.traces.trace import Logits

MAPPED_LIMIT_GIB = 16
LOADED_LIMIT_GIB = 2  # for files that cannot be memory-mapped
HEAD_BYTES = 4096  # enough to tell the formats apart

_ID_NAMES = ("ids", "tokens", "sequences", "responses")
_LOGIT_NAMES = ("logits", "scores", "logprobs")
_SCORES = re.compile("log_?p|logit")
_GARBLED = 0.1  # of random bytes, about half are no text

# Opens the file anew, so that pages which were read do not stay in memory.
_Opener = Callable[[], Any]


def array_format(head: bytes) -> str | None:
    """Recognise an array file by its first bytes. Return None for text."""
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


def read_arrays(path: Path, kind: str, width: int | None) -> tuple[str, list[dict[str, Any]]]:
    """Return the format's name, and the fields of each batch in the file."""
    # numpy, torch, zipfile and safetensors raise many unrelated types for a damaged file.
    try:
        name, opener = _opener(path, kind, width)
        if isinstance(saved := opener(), list) and all(isinstance(x, dict) for x in saved):
            return f"{name} file", [_fields(partial(_item, opener, n)) for n in range(len(saved))]
        return f"{name} file", [_fields(opener if isinstance(saved, dict) else _named(opener))]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except pickle.UnpicklingError:
        raise UsageError(
            f"{path} is damaged, or holds Python objects besides tensors, which are never loaded. "
            "Save a tensor or a dict of tensors, such as dict(data.batch) in verl, or "
            "vars(experience) in OpenRLHF"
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
        return kind, lambda: np.memmap(path, "<f4", "r").reshape(-1, width)
    if kind == "npy":
        return kind, partial(np.load, path, mmap_mode="r", allow_pickle=False)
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


def _torch_file(path: Path, mapped: bool) -> Any:
    import torch

    return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)


def _item(opener: _Opener, key: Any) -> Any:
    return opener()[key]


def _named(opener: _Opener) -> _Opener:
    """Call a file's only array `logits` if it holds floats, and otherwise `token_ids`."""
    return lambda: {"logits" if _float_axes(saved := opener()) else "token_ids": saved}


def with_arrays(fields: dict[str, Any]) -> dict[str, Any]:
    """Read the rows of logits in a JSON object just as those in an array file are read."""
    arrays: dict[str, Any] = {}
    for key in (key for key in _LOGIT_NAMES if isinstance(fields.get(key), list) and fields[key]):
        value, axes = fields[key], _axes(fields[key])
        if key == "logits" and isinstance(value[0], Logits):  # they come from an array file
            return fields
        if key == "logits" or (holds_numbers(value) and axes > max(_id_axes(fields), 1)):
            ragged = axes == 3 and len({np.shape(rows) for rows in value}) > 1
            arrays[key] = [np.array(x, float) for x in value] if ragged else np.array(value, float)
    return _fields(lambda: fields | arrays) if arrays else fields


def _fields(opener: _Opener) -> dict[str, Any]:
    """Return the logits as lazy rows, other large arrays as digests, and the rest as lists."""
    saved = opener()
    # Floats with more axes than the ids have are rows of logits, or something as large.
    large = sorted((k for k in saved if _float_axes(saved[k]) > _id_axes(saved)), key=_natural)
    keys = [key for key in _LOGIT_NAMES if key in large][:1]
    if _float_axes(saved.get("logits")):
        keys = ["logits"]
    elif not keys and not any(map(_SCORES.search, saved.keys() - large)):
        keys = large if len(large) == 1 or not _id_axes(saved) else []
    fields = {key: _plain(value) for key, value in saved.items() if key not in (*large, *keys)}
    for key in (key for key in large if key not in keys):
        fields[key] = digest(saved[key]) if _SCORES.search(key) else True
    logits = [rows for key in keys for rows in _logits_in(partial(_item, opener, key))]
    if len({rows.width for rows in logits}) > 1:
        raise UsageError('its arrays differ in width. Name the one with the logits "logits"')
    return fields | ({"logits": logits} if logits else {})


def _logits_in(opener: _Opener) -> list[Logits]:
    """Return each sequence's logits, from an array or from a list of arrays."""
    saved = opener()

    def rows(count: int, width: int, pick: Callable[[Any, slice], Any]) -> Logits:
        if width < 2:
            raise UsageError("the last axis of the logits must be the vocabulary")
        return Logits(count, width, lambda start, stop: _numpy(pick(opener(), slice(start, stop))))

    def of_steps(number: int, steps: Any, part: slice) -> Any:
        return np.stack([_numpy(step.reshape(-1, step.shape[-1])[number]) for step in steps[part]])

    def of_sequence(number: int, sequences: Any, part: slice) -> Any:
        return sequences[number][part]

    # transformers' generate gives a tuple with one [batch, vocabulary] for each step.
    if isinstance(saved, tuple) or (
        isinstance(saved, list) and all(step.shape[:-1] in ((), (1,)) for step in saved)
    ):
        batch, width = saved[0].reshape(-1, saved[0].shape[-1]).shape
        return [rows(len(saved), width, partial(of_steps, n)) for n in range(batch)]
    if _axes(saved) == 3:
        return [rows(len(x), x.shape[1], partial(of_sequence, n)) for n, x in enumerate(saved)]
    if _axes(saved) > 3:
        raise UsageError(
            f"the array of logits has the shape {tuple(np.shape(saved))}; expected "
            "[steps, vocabulary] or [sequences, steps, vocabulary]"
        )
    count, width = saved.reshape(-1, saved.shape[-1]).shape
    return [rows(count, width, lambda array, part: array.reshape(count, width)[part])]


def digest(arrays: Any) -> str | float:
    """Hash an array or a list of them, so that two files can still be compared. NaN gives NaN."""
    hashes = []
    for array in arrays if isinstance(arrays, list | tuple) else [arrays]:
        values = _numpy(array).astype(np.float64)  # as JSON would give them
        if np.isnan(values).any():
            return math.nan
        hashes.append(hashlib.sha256(values.tobytes()).hexdigest())
    return " ".join(hashes)


def _axes(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + _axes(value[0]) if value else 1
    return getattr(value, "ndim", 0)


def _id_axes(fields: dict[str, Any]) -> int:
    ids = (value for key, value in fields.items() if key.endswith(_ID_NAMES))
    return max((_axes(value) for value in ids if not _float_axes(value)), default=0)


def holds_numbers(value: Any) -> bool:
    """Tell whether the first item of a nested list is a number."""
    while isinstance(value, list) and value:
        value = value[0]
    return type(value) in (int, float)


def _float_axes(value: Any) -> int:
    """Count the axes of an array of floats, or of a list of them. Anything else has 0."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return _axes(value) if "float" in str(getattr(first, "dtype", "")) else 0


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _numpy(rows: Any) -> NDArray[Any]:
    if not isinstance(rows, np.ndarray):
        rows = rows.detach()
        rows = (rows if rows.element_size() > 2 else rows.float()).numpy()
    return np.array(rows, dtype=np.float64 if rows.itemsize > 4 else np.float32)


def _natural(key: str) -> list[Any]:
    """Sort arr_10 after arr_9."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", key))]
