"""Digests of the CPU kernels on inputs that are the same everywhere. Run it to print them."""

import json
import sys
from hashlib import sha256

import torch
from kernel_testing import bits, indices

import samebits
from samebits._core import draws
from samebits_kernels import PagedBatch, cpu
from samebits_kernels.cpu._activations import FORMULAS, activation

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _matmul(dtype):
    for m, k, n in [(1, 576, 200), (5, 128, 64), (8, 64, 40), (7, 333, 45), (150, 2100, 70)]:
        a, weight = (draws.spread(f"{size}", 3, size, k).to(dtype) / 8 for size in (m, n))
        yield cpu.matmul(a, weight.T)
        yield cpu.matmul(a, weight.T.contiguous())


def _rows(dtype):
    for width in (1, 77, 5000):
        x, gain = (4 * draws.normal("x", 9, width)).to(dtype), draws.normal("g", width).to(dtype)
        x[0, 0], x[1, 0], x[2] = torch.nan, -torch.inf, x[2] * 2.0**-20
        yield from (cpu.softmax(x), cpu.log_softmax(x), cpu.rmsnorm(x, gain, 1e-5))


def _attention(dtype):
    for dim in (64, 20):
        q = draws.normal("q", 46, 6, dim).to(dtype)
        k, v = (draws.normal(seed, 60, 16, 2, dim).to(dtype) for seed in "kv")
        batch = PagedBatch(
            block_table=draws.permutation("pages", 60).view(3, 20).int(),
            query_start=indices([0, 1, 6, 46]),
            kv_len=indices([300, 77, 40]),
            max_query_len=40,
            max_kv_len=300,
            parents=indices([-1, -1, 0, 0, 2, 1, *range(-1, 39)]),
        )
        yield cpu.attention(q, k, v, batch)
        yield cpu.attention(q, k, v, batch, window=33, softcap=2.0)


def _linear_attention(dtype):
    for dim, value_dim in ((128, 128), (21, 75)):
        q, k = ((draws.normal(seed, 2, 19, 3, dim) / 16).to(dtype) for seed in "qk")
        v, state = draws.normal("v", 2, 19, 3, value_dim), draws.normal("s", 2, 3, dim, value_dim)
        g, beta = -draws.normal("g", 2, 19, 3).abs(), draws.normal("b", 2, 19, 3).abs() / 4
        g[0, 5, 0], g[0, 9, 1], g[1, 7:9], k[1, 7:9] = -69, -95, 0, 0  # two flushes, and padding
        yield from cpu.linear_attention(q, k, v.to(dtype), g, beta.to(dtype), state)
        yield from cpu.linear_attention(q, k, v.to(dtype), g, None, state)


def _activations(dtype):
    x = draws.spread("x", 7, 3001).to(dtype)
    names = FORMULAS if dtype == torch.float32 else ["silu"]  # the dtypes share every formula
    return (activation(x, name) for name in names)


def _model(dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 72, "intermediate_size": 109, "vocab_size": 211}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads)).to(dtype).eval()
    # The buffers too, since transformers computes its rotary frequencies with torch's pow.
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        x.data.copy_(draws.normal(name, *x.shape) / 4)
    with samebits.invariant(model):
        return [model(draws.integers("ids", 211, 2, 37)).logits]


FAMILIES = (_matmul, _rows, _attention, _linear_attention, _activations, _model)


def digest(tensors):
    return sha256(b"".join(bits(x).numpy().tobytes() for x in tensors)).hexdigest()[:16]


def digests(dtype):
    return {family.__name__[1:]: digest(family(DTYPES[dtype])) for family in FAMILIES}


if __name__ == "__main__":
    print(json.dumps({dtype: digests(dtype) for dtype in sys.argv[1:] or DTYPES}, indent=2))
