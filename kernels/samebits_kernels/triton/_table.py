"""Reads and writes tuning tables, which give one GPU model a configuration for each size."""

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
    """Name a table after its GPU and Triton version, since another version may give other bits."""
    slug = re.sub(r"[^a-z0-9]+", "-", device_name.lower()).strip("-")
    return f"{slug}-triton-{triton.__version__}.json"


def write(path: Path, table: Table) -> None:
    entries = {key: [asdict(choice) for choice in choices] for key, choices in table.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".tmp")
    unfinished.write_text(json.dumps({"format": _FORMAT, "entries": entries}, indent=1) + "\n")
    unfinished.replace(path)


def read(path: Path) -> Table:
    """Read a table. A missing file gives an empty one."""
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
    choices = [Choice(row["size"], config_type(**row["config"]), row["seconds"]) for row in rows]
    if len({choice.config.order for choice in choices}) != 1:
        raise ValueError(f"{key} must have exactly one reduction order")
    return sorted(choices, key=lambda choice: choice.size)


@cache
def _installed(device_name: str) -> Table:
    """Read the table once, so that one written meanwhile cannot change a process's bits."""
    return read(directory() / file_name(device_name))


def tuned_config(device_name: str, key: str, size: int) -> Any | None:
    choices = _installed(device_name).get(key)
    if choices is None:
        return None
    return next((choice for choice in choices if size <= choice.size), choices[-1]).config
