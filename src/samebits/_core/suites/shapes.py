"""Turning what a user writes for a shape into the explicit sizes that an op takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from reprlib import repr as short
from typing import Any

from samebits._core.errors import UsageError, known
from samebits._core.suites.ops import FUNCTION, OPS, weights_of
from samebits._core.suites.presets import PRESETS, Preset, find_preset

ShapeSpec = str | PathLike[str] | Mapping[str, Any]

# Keys that no model decides, such as the context. Beside a preset, ops that lack them ignore them.
_FREE_KEYS = {key for op in OPS.values() for key in (*op.default_sizes, *op.optional_keys)}
_NO_KEYS = OPS[FUNCTION].default_shape
_EVERY_KEY = dict.fromkeys(["preset", "layer", *(key for op in OPS.values() for key in op.keys)])


@dataclass(frozen=True)
class Shape:
    items: tuple[tuple[str, int], ...]
    model: Preset | None = None

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.items)

    def __getitem__(self, key: str) -> int:
        return self.sizes[key]


def shape_text(op: str, shape: Shape, *, replayable: bool = False) -> str:
    """Write the shape as `--shape` takes it. A config.json's name is shown unless `replayable`."""
    sizes, model = shape.sizes, shape.model
    if model is None or (replayable and model.name not in PRESETS):
        return ",".join(f"{key}={value}" for key, value in sizes.items()) or _NO_KEYS
    if OPS[op].default_sizes and model.name in PRESETS:
        implied = _implied(op, model) | {"context": 0}
        sizes = {key: value for key, value in sizes.items() if implied.get(key) != value}
    return ",".join([model.name, *(f"{key}={value}" for key, value in sizes.items())])


def parse_spec(spec: ShapeSpec, *, any_keys: bool = False) -> dict[str, Any]:
    """Parse a mapping, or text such as `llama-3-8b,context=8192`. A bare name is `preset`."""
    if isinstance(spec, Mapping):
        keys = {str(key).lower(): value for key, value in spec.items()}
    elif isinstance(spec, PathLike) or (isinstance(spec, str) and "=" not in spec):
        keys = {"preset": str(spec).strip()}
    elif isinstance(spec, str):
        keys = _parse_keys(spec)
    else:
        raise UsageError(f"a shape is a preset, a config.json or sizes, not {short(spec)}")
    for key, value in keys.items():
        if not (any_keys and key.isidentifier()):
            known("shape key", key, _EVERY_KEY)
        if key not in ("preset", "layer") and (type(value) is not int or not 0 < value < 2**40):
            raise UsageError(f"shape key {key} must be a positive whole number, not {short(value)}")
    return keys


def _parse_keys(spec: str) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    path = []  # all that is not a key, since a path may hold commas and equals signs
    for part in filter(str.strip, spec.split(",")):
        key, equals, value = (text.strip() for text in part.partition("="))
        key = key.lower()
        if not equals or (key != "preset" and re.search(r"[/\\]|\.json", part)):
            path.append(part)
        elif key in keys:
            raise UsageError(f"shape {short(spec)} gives {key} twice")
        else:
            keys[key] = int(value) if re.fullmatch(r"-?\d{1,18}", value) else value
    if path and "preset" in keys:
        raise UsageError(f"shape {short(spec)} gives preset twice")
    return ({"preset": ",".join(path).strip()} if path else {}) | keys


def fits(op: str, keys: Mapping[str, Any]) -> bool:
    """Return whether a parsed shape is meant for `op`."""
    if OPS[op].takes_any_keys:
        return keys == {"preset": _NO_KEYS} or not keys.keys() & {"preset", "layer"}
    spare = {"preset", "layer", *_FREE_KEYS} if "preset" in keys else set()
    return set(keys) <= set(OPS[op].keys) | spare


def resolve_shape(op: str, spec: ShapeSpec, folder: Path = Path()) -> Shape:
    entry, keys = OPS[op], parse_spec(spec, any_keys=OPS[op].takes_any_keys)
    if OPS[op].takes_any_keys:
        if not fits(op, keys):
            raise UsageError("a function's shape is keys for its builder, such as width=576")
        return Shape(tuple(sorted(item for item in keys.items() if item[0] != "preset")))
    if not fits(op, keys):
        raise UsageError(
            f"{op} takes a preset or the shape keys {', '.join(entry.keys)}, not {', '.join(keys)}"
        )
    model = find_preset(str(keys["preset"]), folder) if "preset" in keys else None
    layer = known("layer", str(keys.get("layer", "down")), weights_of(model)) if model else ""
    implied = entry.of_model(model, layer) if model else {}
    unclear = {"head_dim", "n" if layer == "qkv" else ""} & implied.keys() - keys.keys()
    if model and model.key_dim and unclear:
        raise UsageError(
            f"{model.name} has heads of {model.key_dim} for queries and keys and of "
            f"{model.head_dim} for values, but {op} takes one size; give {unclear.pop()} yourself"
        )
    sizes = {**entry.default_sizes, **implied} | {
        key: keys[key] for key in entry.keys if key in keys
    }
    if "heads" in sizes:
        sizes.setdefault("kv_heads", sizes["heads"])
    missing = [key for key in entry.keys if key not in sizes and key not in entry.optional_keys]
    if missing:
        raise UsageError(f"the shape for {op} lacks {', '.join(missing)}")
    entry.validate(sizes)
    if model and not any(
        entry.of_model(model, name).items() <= sizes.items() for name in weights_of(model)
    ):
        model = None
    return Shape(tuple((key, sizes[key]) for key in entry.keys if key in sizes), model)


def decoder_shape(model: Preset, context: int) -> Shape:
    sizes = _implied("verify", model) | {"context": context}
    return Shape(tuple((key, sizes[key]) for key in OPS["verify"].keys), model)


def _implied(op: str, model: Preset) -> dict[str, int]:
    return {**OPS[op].default_sizes, **OPS[op].of_model(model, "down")}
