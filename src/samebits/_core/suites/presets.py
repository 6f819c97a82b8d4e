"""Real models' dimensions, by name or from a Hugging Face config.json."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from reprlib import repr as short
from typing import Any

from samebits._core.errors import UsageError, known
from samebits._core.files import read_text


@dataclass(frozen=True)
class Preset:
    name: str
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    key_dim: int | None = None  # of queries and keys, if `head_dim` holds only for values
    recurrent: tuple[tuple[str, int], ...] = ()  # a hybrid's sizes for linear_attention


PRESETS = {
    preset.name: preset
    for preset in (
        Preset("smollm2-135m", 576, 1536, 9, 3, 64, 49152),
        Preset("qwen2.5-0.5b", 896, 4864, 14, 2, 64, 151936),
        Preset("llama-3-8b", 4096, 14336, 32, 8, 128, 128256),
        Preset(
            *("qwen3-next", 2048, 512, 16, 2, 256, 151936),
            recurrent=(("heads", 32), ("key_dim", 128), ("value_dim", 128)),
        ),
    )
}

_DENSE_WIDTHS = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "dff")
_SIZES = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
# transformers' defaults. A config, above all a nested one, leaves out what equals them.
_DEFAULTS: dict[str, dict[str, Any]] = {
    family: dict(zip((*_SIZES, "head_dim", "vocab_size"), sizes, strict=True))
    for family, sizes in {
        "llama": (4096, 11008, 32, None, None, 32000),
        "mistral": (4096, 14336, 32, 8, None, 32000),
        "mixtral": (4096, 14336, 32, 8, None, 32000),
        "qwen2": (4096, 22016, 32, 32, None, 151936),
        "qwen3": (4096, 22016, 32, 32, 128, 151936),
        "gemma": (3072, 24576, 16, 16, 256, 256000),
        "gemma2": (2304, 9216, 8, 4, 256, 256000),
        "gemma3_text": (2304, 9216, 8, 4, 256, 262208),
    }.items()
} | {
    "falcon": {"multi_query": True},
    "gpt_bigcode": {"multi_query": True},
    "deepseek_v3": {"first_k_dense_replace": 3},
}


def find_preset(name: str, folder: Path) -> Preset:
    """Return the preset of this name, or read a config.json or its folder within `folder`."""
    if name.lower() in PRESETS:
        return PRESETS[name.lower()]
    path = folder / Path(name).expanduser()
    if path.is_dir():
        return _from_config(path / "config.json")
    if path.suffix == ".json" or path.exists():
        return _from_config(path)
    return PRESETS[known("shape preset", name, PRESETS)]


def _from_config(path: Path) -> Preset:
    config = _decoder_config(path)

    def size(*keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key) is not None), None)
        value = config[key] if key else default
        if value is None:
            raise UsageError(
                f"{path} has no {keys[0]}. It is not a decoder's config.json, or leaves that size "
                "to a default that samebits does not know; give the shape by its keys"
            )
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            value = value[0]  # the same for every layer
        if type(value) is not int or not 0 < value < 2**40:
            raise UsageError(
                f"{path}: {key or keys[0]} must be one positive whole number, not {short(value)}"
            )
        return value

    hidden = size("hidden_size", "n_embd", "d_model", "n_embed", "embed_dim")
    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
    head_dim = size("head_dim", "kv_channels", "attention_head_dim", default=hidden // heads)
    if config.get("qk_nope_head_dim"):  # latent attention
        head_dim = size("qk_nope_head_dim")
        head_dim += size("qk_rope_head_dim") if config.get("qk_rope_head_dim") else 0
    value_dim = size("v_head_dim", default=head_dim)
    expert = "moe_intermediate_size"
    widths = (*_DENSE_WIDTHS, expert) if _has_dense_layer(config) else (expert, *_DENSE_WIDTHS)
    return Preset(
        # Named by what it holds, so that a case keeps its id when the file moves.
        name=re.sub(r"[^\w.-]", "-", f"{_model_type(config)[:60] or 'config'}-{hidden}"),
        hidden=hidden,
        intermediate=size(*widths, default=size("expansion_ratio", default=4) * hidden),
        heads=heads,
        kv_heads=_kv_heads(config, size, heads),
        head_dim=value_dim,
        vocab=size("vocab_size", "padded_vocab_size"),
        key_dim=None if head_dim == value_dim else head_dim,
        recurrent=tuple(_recurrent(config, size, hidden).items()),
    )


def _recurrent(config: dict[str, Any], size: Callable[..., int], hidden: int) -> dict[str, int]:
    if config.get("linear_num_value_heads"):
        dims = {f"{x}_dim": size(f"linear_{x}_head_dim", default=128) for x in ("key", "value")}
        return {"heads": size("linear_num_value_heads"), **dims}
    # Bamba, Granite and Falcon-H1; Nemotron-H; and Mamba-2 itself.
    for keys in (
        ("mamba_n_heads", "mamba_d_state", "mamba_d_head"),
        ("mamba_num_heads", "ssm_state_size", "mamba_head_dim"),
        ("num_heads", "state_size", "head_dim"),
    ):
        if all(map(config.get, keys)):
            heads = size(keys[0])
            inner = size("mamba_d_ssm", default=size("mamba_expand", default=2) * hidden)
            value_dim = max(1, inner // heads) if config[keys[2]] == "auto" else size(keys[2])
            return {"heads": heads, "key_dim": size(keys[1]), "value_dim": value_dim, "mamba": 1}
    return {}


def _decoder_config(path: Path) -> dict[str, Any]:
    """Return the decoder's settings as one flat dict, with its family's defaults filled in."""
    text = read_text(path)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON, or passes its limits: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} is not a model's config.json: it holds no JSON object")
    # Multimodal models nest their decoder.
    for key in ("thinker_config", "text_config", "llm_config", "language_config"):
        if config.get(key) and isinstance(config[key], dict):
            config = config[key]
    for key in ("attn_config", "ffn_config"):  # as in MPT and DBRX
        if isinstance(config.get(key), dict):
            config = config[key] | config
    return _DEFAULTS.get(_model_type(config), {}) | config


def _model_type(config: dict[str, Any]) -> str:
    name = config.get("model_type")
    return name if isinstance(name, str) else ""


def _has_dense_layer(config: dict[str, Any]) -> bool:
    counts = "first_k_dense_replace", "mlp_only_layers", "num_dense_layers", "moe_layer_start_index"
    strides = "decoder_sparse_step", "moe_layer_freq"
    return (
        any(map(config.get, counts))
        or any(config.get(key) not in (None, 1) for key in strides)
        or "dense" in str(config.get("mlp_layer_types"))
    )


def _kv_heads(config: dict[str, Any], size: Callable[..., int], heads: int) -> int:
    multi_query = config.get("multi_query") or config.get("attn_type") == "multiquery_attention"
    keys = ["num_key_value_heads", "n_head_kv", "kv_n_heads", "n_kv_heads", "num_query_groups"]
    if config.get("new_decoder_architecture"):  # any other Falcon ignores its num_kv_heads
        multi_query = False
    keys += [] if multi_query else ["num_kv_heads"]
    keys += ["multi_query_group_num"] if config.get("multi_query_attention") else []
    return size(*keys, default=1 if multi_query else heads)
