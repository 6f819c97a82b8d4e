"""Describes each engine: its extra request fields, its prefix cache, and its loaded weights."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from samebits._diagnose.probe.connection import Connection, Declined

# Greedy decoding with nothing else in the way. Left unstated, these come from the server's flags
# or, in vLLM and SGLang, from the model's generation config.
STANDARD = {"top_p": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "seed": 0}
_NEUTRAL = {"top_k": -1, "min_p": 0.0}  # SGLang and older vLLM refuse a top_k of 0
_SGLANG = _NEUTRAL | {"repetition_penalty": 1.0, "return_token_ids": True}
_VLLM = _SGLANG | {"return_tokens_as_token_ids": True}
OLLAMA_OPTIONS = _NEUTRAL | {"repeat_penalty": 1.0, "typical_p": 1.0}  # only on its own API
_LLAMA_CPP = OLLAMA_OPTIONS | {
    "dry_multiplier": 0.0,
    "xtc_probability": 0.0,
    "top_n_sigma": -1.0,
    "dynatemp_range": 0.0,
    "mirostat": 0,
}
# The narrowest dtype that llama.cpp and Ollama compute in, by file type. Their KV cache is fp16.
_DTYPES = {"F32": "fp16", "F16": "fp16", "BF16": "bf16"}
_FILE_TYPE = re.compile(r"(?<![A-Z\d])(B?F16|F32|[IT]?Q\d(_[A-Z\d]{1,3})+|MXFP4)(?![A-Z\d])")


@dataclass(frozen=True)
class ServerEngine:
    name: str
    title: str
    extras: dict[str, Any]
    cache_switch: str | None = None  # the field that keeps one request from the prefix cache
    paged: bool = True  # its cache may hold whole blocks of tokens only


VLLM = ServerEngine("vllm", "vLLM", _VLLM, "cache_salt")
SGLANG = ServerEngine("sglang", "SGLang", _SGLANG, "cache_salt")
LLAMA_CPP = ServerEngine("llama.cpp", "llama.cpp", _LLAMA_CPP, "cache_prompt", paged=False)
OLLAMA = ServerEngine("ollama", "Ollama", {}, paged=False)  # known by its system_fingerprint
# A gateway may hide any of them.
OTHER = ServerEngine("other", "an OpenAI-compatible server", _VLLM | {"repeat_penalty": 1.0})
BY_OWNER = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP}  # in the list of models


@dataclass(frozen=True)
class Weights:
    """Describes the GGUF file that a llama.cpp or Ollama server has loaded."""

    path: str | None = None  # only if this machine can read it. It is printed, and never stored
    file_type: str | None = None

    @property
    def quantisation(self) -> str | None:
        return None if self.file_type in _DTYPES else self.file_type

    @property
    def dtype(self) -> str:
        """Return the --dtype for a diagnosis. That adds int8 activations for a quantised file."""
        return _DTYPES.get(self.file_type or "", "bf16")


async def find_weights(connection: Connection, engine: ServerEngine, model: str | None) -> Weights:
    """Ask the server for its GGUF file, since a model's name need not say that it is quantised."""
    root, path, described = connection.address.root, "", ""
    with suppress(Declined, LookupError, TypeError):
        if engine is OLLAMA:
            shown, _ = await connection.send(f"{root}/api/show", {"model": model})
            described, modelfile = shown["details"]["quantization_level"], shown["modelfile"]
            if not re.search("(?m)^ADAPTER ", modelfile):
                path = re.findall("(?m)^FROM (.*)", modelfile)[0]
        elif engine is LLAMA_CPP:
            properties, _ = await connection.send(f"{root}/props")
            path = properties["model_path"]
            described = os.path.basename(path).upper()  # it gives no type, but GGUF names state it
    file_type = _FILE_TYPE.search(str(described))
    readable = file_type and os.path.isfile(str(path)) and os.access(str(path), os.R_OK)
    return Weights(str(path) if readable else None, file_type[0] if file_type else None)
