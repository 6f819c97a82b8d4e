"""Tiny decoders that owe nothing to transformers. Both keep a static cache, written in place.

Both are called as `model(ids)` for one pass, and as `model(ids, input_pos)` with the cache.
"""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, KV_HEADS, HEAD_DIM, HIDDEN, CONTEXT = 211, 72, 4, 2, 18, 109, 48


class StaticCache(nn.Module):
    def __init__(self, batch, like):
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, like.new_zeros(batch, KV_HEADS, CONTEXT, HEAD_DIM), False)

    def forward(self, input_pos, k, v):
        self.keys[:, :, input_pos], self.values[:, :, input_pos] = k, v
        return self.keys, self.values


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        scale = torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + 1e-5)
        return (wide * scale).type_as(x) * self.weight


def rotated(x, angles):
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).type_as(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wqkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.wo = nn.Linear(HEADS * HEAD_DIM, WIDTH, bias=False)
        self.kv_cache = None

    def forward(self, x, angles, mask, input_pos):
        heads = self.wqkv(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, k = rotated(q, angles), rotated(k, angles)
        if input_pos is not None:
            k, v = self.kv_cache(input_pos, k, v)
        k, v = (own.repeat_interleave(HEADS // KV_HEADS, 1) for own in (k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.w2 = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return self.w2(functional.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(), Attention()
        self.ffn_norm, self.feed_forward = RMSNorm(), FeedForward()

    def forward(self, x, *context):
        x = x + self.attention(self.attention_norm(x), *context)
        return x + self.feed_forward(self.ffn_norm(x))


class FastDecoder(nn.Module):
    """In the style of gpt-fast: each cached call attends to the whole cache, under a mask."""

    def __init__(self, layers):
        super().__init__()
        self.tok_embeddings = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.norm, self.output = RMSNorm(), nn.Linear(WIDTH, VOCABULARY, bias=False)
        turns = torch.arange(CONTEXT)[:, None] * 1e4 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.register_buffer("angles", torch.stack([turns.cos(), turns.sin()], -1), False)
        self.register_buffer("causal", torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).tril(), False)

    def set_kv_cache(self, batch_size, **_):
        for layer in self.layers:
            layer.attention.kv_cache = StaticCache(batch_size, self.output.weight)

    def forward(self, idx, input_pos=None):
        if input_pos is None:
            length = idx.shape[1]
            angles, mask = self.angles[:length], self.causal[None, None, :length, :length]
        else:
            angles, mask = self.angles[input_pos], self.causal[None, None, input_pos]
        x = self.tok_embeddings(idx)
        for layer in self.layers:
            x = layer(x, angles, mask, input_pos)
        return self.output(self.norm(x))


def gpt_fast(dtype=torch.float32, layers=2):
    return _randomised(FastDecoder(layers), dtype)


def litgpt(dtype=torch.float32, layers=2, **changes):
    """The real litgpt's GPT."""
    source = _litgpt_model()
    settings = {
        "block_size": CONTEXT,
        "padded_vocab_size": VOCABULARY,
        "n_layer": layers,
        "n_embd": WIDTH,
        "n_head": HEADS,
        "n_query_groups": KV_HEADS,
        "intermediate_size": HIDDEN,
        "rotary_percentage": 1.0,
        "parallel_residual": False,
        "bias": False,
        "norm_class_name": "RMSNorm",
        "mlp_class_name": "LLaMAMLP",
    }
    return _randomised(source.GPT(source.Config(**settings | changes)), dtype)


@cache
def _litgpt_model():
    """litgpt.model alone. The rest of the package needs Lightning, and an older huggingface-hub."""
    sys.path.append(f"{sys.prefix}/litgpt")  # where the Makefile installs it
    if find_spec("litgpt") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`make test` installs litgpt")
    sys.modules["litgpt"] = module_from_spec(find_spec("litgpt"))  # without running __init__
    # Used only to load old checkpoints.
    sys.modules["litgpt.scripts.convert_hf_checkpoint"] = SimpleNamespace(qkv_reassemble=None)
    return import_module("litgpt.model")


def _randomised(model, dtype):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(float(parameter.ndim == 1), 0.15, generator=generator)
    return model.to(dtype).eval()


def token_ids(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (batch, length), generator=generator)


@torch.no_grad()
def cached(model, ids, prefill=1, step=1):
    """Logits [B, T, V] through a new cache: `prefill` tokens at once, then `step` in each call."""
    weight = next(model.parameters())
    model.set_kv_cache(len(ids), device=weight.device, dtype=weight.dtype)
    first, rest = torch.arange(ids.shape[1], device=ids.device).tensor_split([prefill])
    calls = [first, *(rest.split(step) if len(rest) else ())]
    return torch.cat([model(ids[:, input_pos], input_pos) for input_pos in calls], 1)
