"""Tuning tables: for one GPU model and Triton version, a configuration for each range of sizes."""

import json
import os
import re
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton

from samebits_kernels.triton._configs import AttentionConfig, MatmulConfig

DIRECTORY_VARIABLE = "SAMEBITS_TUNING_DIR"
_FORMAT = 1
_CONFIG_TYPES = {"matmul": MatmulConfig, "attention": AttentionConfig}
_EARLIER_NAMES = {"segment": "split", "spread": "split_k"}


@dataclass(frozen=True)
class Choice:
    size: int  # serves sizes up to this one; an entry's last choice also serves all larger ones
    config: Any
    seconds: float


Table = dict[str, list[Choice]]


def matmul_key(n: int, k: int, dtype: torch.dtype) -> str:
    return f"matmul {dtype} n={n} k={k}"


def attention_key(head_dim: int, group: int, dtype: torch.dtype) -> str:
    return f"attention {dtype} head_dim={head_dim} group={group}"


def directory() -> Path:
    return Path(os.environ.get(DIRECTORY_VARIABLE) or Path(__file__).parent / "_tables")


def file_name(device_name: str) -> str:
    """Names the compiler too, since another version need not give the bits that were compared."""
    slug = re.sub(r"[^a-z0-9]+", "-", device_name.lower()).strip("-")
    return f"{slug}-triton-{triton.__version__}.json"


def write(path: Path, table: Table) -> None:
    entries = {key: [asdict(choice) for choice in choices] for key, choices in table.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(json.dumps({"format": _FORMAT, "entries": entries}, indent=1) + "\n")
    unfinished.replace(path)


def read(path: Path) -> Table:
    """A missing file is an empty table."""
    if not path.exists():
        return {}
    try:
        document = json.loads(path.read_text())
        if document["format"] != _FORMAT:
            raise ValueError(f"format {document['format']} is not {_FORMAT}")
        return {key: _parse_entry(key, rows) for key, rows in document["entries"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid tuning table ({error}); delete it") from error


def _parse_entry(key: str, rows: list[dict[str, Any]]) -> list[Choice]:
    config_type = _CONFIG_TYPES[key.split()[0]]
    choices = []
    for row in rows:
        fields = {_EARLIER_NAMES.get(name, name): value for name, value in row["config"].items()}
        choices.append(Choice(row["size"], config_type(**fields), row["seconds"]))
    if len({choice.config.order for choice in choices}) != 1:
        raise ValueError(f"{key} must have exactly one reduction order")
    return sorted(choices, key=lambda choice: choice.size)


@cache
def _installed(device_name: str) -> Table:
    """Read once, so that a table written meanwhile cannot change a running process's bits."""
    return read(directory() / file_name(device_name))


def tuned_config(device_name: str, key: str, size: int) -> Any | None:
    choices = _installed(device_name).get(key)
    if choices is None:
        return None
    return next((choice for choice in choices if size <= choice.size), choices[-1]).config
