"""What each engine takes beyond OpenAI's fields, and how its prefix cache works."""

from dataclasses import dataclass
from typing import Any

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
