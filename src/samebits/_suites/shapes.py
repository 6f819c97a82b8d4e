"""From what a user writes for a shape to the explicit sizes that an op takes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from samebits._base.errors import UsageError, known
from samebits._suites.presets import PRESETS, Preset, find_preset

ShapeSpec = str | PathLike[str] | Mapping[str, Any]

_HEADS = ("heads", "kv_heads", "head_dim", "context")
KEYS = {
    "matmul": ("k", "n"),
    "softmax": ("width",),
    "log_softmax": ("width",),
    "rmsnorm": ("width",),
    "attention": (*_HEADS, "window", "softcap"),
    "verify": ("hidden", "intermediate", *_HEADS, "layers", "vocab"),
}
_OPTIONAL = ("window", "softcap")
_DEFAULTS = {
    "attention": {"context": 600},
    "verify": {"context": 160, "layers": 2, "vocab": 4096},
}
# Setting one of these leaves a preset's shape the model's own.
_FREE_KEYS = ("context", "layers", "vocab", "window", "softcap")
_EVERY_KEY = dict.fromkeys(["preset", "layer", *(key for keys in KEYS.values() for key in keys)])
MIN_CONTEXT = 8

DEFAULT_SHAPES: dict[str, ShapeSpec] = {
    "matmul": "smollm2-135m,layer=out",
    "softmax": "width=4096",
    "log_softmax": "width=4096",
    "rmsnorm": "smollm2-135m",
    "attention": "smollm2-135m",
    "verify": "smollm2-135m",
}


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
    """The shape as `--shape` takes it. A config.json's name is shown unless `replayable`."""
    sizes, model = shape.sizes, shape.model
    if model is None or (replayable and model.name not in PRESETS):
        return ",".join(f"{key}={value}" for key, value in sizes.items())
    if op in _DEFAULTS and model.name in PRESETS:
        implied = _DEFAULTS[op] | _model_sizes(op, model, "down") | {"context": 0}
        sizes = {key: value for key, value in sizes.items() if implied.get(key) != value}
    return ",".join([model.name, *(f"{key}={value}" for key, value in sizes.items())])


def parse_spec(spec: ShapeSpec) -> dict[str, Any]:
    """`"llama-3-8b,context=8192"` or a mapping, as a dict in which a bare name is `preset`."""
    if isinstance(spec, Mapping):
        keys = {str(key).lower(): value for key, value in spec.items()}
    elif isinstance(spec, PathLike) or (isinstance(spec, str) and "=" not in spec):
        keys = {"preset": str(spec).strip()}
    elif isinstance(spec, str):
        keys = {}
        for part in filter(None, map(str.strip, spec.split(","))):
            key, equals, value = (text.strip() for text in part.rpartition("="))
            key = key.lower() if equals else "preset"
            if key in keys:
                raise UsageError(f"shape {spec!r} gives {key} twice")
            keys[key] = int(value) if equals and re.fullmatch(r"-?\d{1,18}", value) else value
    else:
        raise UsageError(f"a shape is a preset, a config.json or keys with sizes, not {spec!r}")
    for key, value in keys.items():
        known("shape key", key, _EVERY_KEY)
        if key not in ("preset", "layer") and (type(value) is not int or not 0 < value < 2**40):
            raise UsageError(f"shape key {key} must be a positive whole number, not {value!r}")
    return keys


def fits(op: str, keys: Mapping[str, Any]) -> bool:
    """Whether a parsed spec is meant for `op`. With a preset, others' free keys are ignored."""
    spare = {"preset", "layer", *_FREE_KEYS} if "preset" in keys else set()
    return set(keys) <= set(KEYS[op]) | spare


def resolve_shape(op: str, spec: ShapeSpec, folder: Path = Path()) -> Shape:
    keys = parse_spec(spec)
    if not fits(op, keys):
        raise UsageError(
            f"{op} takes a preset or the shape keys {', '.join(KEYS[op])}, not {', '.join(keys)}"
        )
    model = find_preset(str(keys["preset"]), folder) if "preset" in keys else None
    implied = _model_sizes(op, model, str(keys.get("layer", "down"))) if model else {}
    given = {key: keys[key] for key in KEYS[op] if key in keys}
    sizes = _DEFAULTS.get(op, {}) | implied | given
    if "heads" in sizes:
        sizes.setdefault("kv_heads", sizes["heads"])
    missing = [key for key in KEYS[op] if key not in sizes and key not in _OPTIONAL]
    if missing:
        raise UsageError(f"the shape for {op} lacks {', '.join(missing)}")
    _require_possible(op, sizes)
    if model and op == "matmul":
        model = model if (sizes["k"], sizes["n"]) in _layers(model).values() else None
    elif any(sizes[key] != value for key, value in implied.items()):
        model = None
    return Shape(tuple((key, sizes[key]) for key in KEYS[op] if key in sizes), model)


def decoder_shape(model: Preset, context: int) -> Shape:
    sizes = _DEFAULTS["verify"] | _model_sizes("verify", model, "down") | {"context": context}
    return Shape(tuple((key, sizes[key]) for key in KEYS["verify"]), model)


def _layers(model: Preset) -> dict[str, tuple[int, int]]:
    """(k, n) of each weight, fused as serving engines fuse them."""
    return {
        "qkv": (model.hidden, (model.heads + 2 * model.kv_heads) * model.head_dim),
        "out": (model.heads * model.head_dim, model.hidden),
        "up": (model.hidden, 2 * model.intermediate),
        "down": (model.intermediate, model.hidden),
        "head": (model.hidden, model.vocab),
    }


def _model_sizes(op: str, model: Preset, layer: str) -> dict[str, int]:
    layers = _layers(model)
    k, n = layers[known("layer", layer, layers)]
    heads = {"heads": model.heads, "kv_heads": model.kv_heads, "head_dim": model.head_dim}
    return {
        "matmul": {"k": k, "n": n},
        "softmax": {"width": model.vocab},
        "log_softmax": {"width": model.vocab},
        "rmsnorm": {"width": model.hidden},
        "attention": heads,
        "verify": {"hidden": model.hidden, "intermediate": model.intermediate, **heads},
    }[op]


def _require_possible(op: str, sizes: dict[str, int]) -> None:
    if "heads" in sizes and sizes["heads"] % sizes["kv_heads"]:
        raise UsageError(
            f"heads ({sizes['heads']}) must be a multiple of kv_heads ({sizes['kv_heads']})"
        )
    if sizes.get("context", MIN_CONTEXT) < MIN_CONTEXT:
        raise UsageError(f"context must be at least {MIN_CONTEXT}, to hold a prefix and drafts")
    if op == "verify" and sizes["head_dim"] % 2:
        raise UsageError(f"rotary positions need an even head_dim, not {sizes['head_dim']}")
    if op == "verify" and sizes["vocab"] < 2:
        raise UsageError("vocab must be at least 2, so that a draft can be wrong")
