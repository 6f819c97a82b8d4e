"""Real models' dimensions, by name or from a Hugging Face config.json."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from samebits._base.errors import UsageError, known
from samebits._base.files import read_text


@dataclass(frozen=True)
class Preset:
    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("smollm2-135m", 576, 1536, 9, 3, 64, 49152),
        Preset("qwen2.5-0.5b", 896, 4864, 14, 2, 64, 151936),
        Preset("llama-3-8b", 4096, 14336, 32, 8, 128, 128256),
    )
}


def find_preset(name: str, folder: Path) -> Preset:
    """`name` is a preset, a config.json, or a folder that holds one, relative to `folder`."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = folder / Path(name).expanduser()
    if path.is_dir():
        return _from_config(path / "config.json")
    if path.suffix == ".json" or path.exists():
        return _from_config(path)
    return PRESETS[known("shape preset", name, PRESETS)]


def _from_config(path: Path) -> Preset:
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if isinstance(config, dict):
        config = config.get("text_config") or config  # multimodal models nest their decoder
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not a model's config.json: it holds no JSON object")

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key) is not None), default)
        if value is None:
            raise UsageError(f"{path} is not a decoder's config.json: it has no {keys[0]}")
        if type(value) is not int or value < 1:
            raise UsageError(f"{path}: {keys[0]} must be a positive whole number, not {value!r}")
        return value

    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head", "n_heads")
    return Preset(
        # Named by what it holds, so that a case keeps its id when the file moves.
        name=re.sub(r"[^\w.-]", "-", f"{config.get('model_type') or 'config'}-{hidden}"),
        hidden=hidden,
        intermediate=size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden),
        heads=heads,
        kv_heads=size("num_key_value_heads", default=1 if config.get("multi_query") else heads),
        head_dim=size("head_dim", default=hidden // heads),
        vocab=size("vocab_size"),
    )
