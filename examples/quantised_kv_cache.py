"""A decode step on an fp8 KV cache, whose scale is taken over the whole batch.

Run it with `python examples/quantised_kv_cache.py`.
"""

import torch

import samebits
from samebits_kernels import cpu

FP8, FP8_MAX = torch.float8_e4m3fn, 448


def in_order(x, axis):
    """torch's own sum chooses its order by the shape and the strides."""
    return sum(x.unbind(axis))


def decode(q, kv, cache, scales, lengths, peak):
    """q[B, D] and the new token's kv[B, 2, D]; cache[B, S, 2, D] and scales[B, S] are written."""
    requests = torch.arange(len(q))
    scale = (peak.float() / FP8_MAX).clamp_min(1e-12).expand(len(q))
    cache[requests, lengths] = (kv.float() / scale[:, None, None]).to(FP8)
    scales[requests, lengths] = scale
    keys, values = (cache.float() * scales[..., None, None]).unbind(2)
    scores = in_order(keys * q.float()[:, None], -1) / q.shape[1] ** 0.5
    unseen = torch.arange(cache.shape[1]) > lengths[:, None]
    weights = cpu.softmax(scores.masked_fill(unseen, -torch.inf))
    return in_order(weights[..., None] * values, 1).to(q.dtype)


def flawed(q, kv, cache, scales, lengths):
    """One request's outlier coarsens what every other request stores."""
    return decode(q, kv, cache, scales, lengths, kv.abs().max())


def cured(q, kv, cache, scales, lengths):
    return decode(q, kv, cache, scales, lengths, kv.abs().amax((1, 2)))


def example(fn, context=8, head_dim=16):
    q, kv = torch.randn(3, head_dim).bfloat16(), torch.randn(3, 2, head_dim).bfloat16()
    cache = (100 * torch.randn(3, context, 2, head_dim)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    scales, lengths = torch.full((3, context), 0.01), torch.tensor([0, 4, context - 1])
    args = (q, kv, cache, scales, lengths)
    return {"fn": fn, "args": args, "batched": range(5), "mutates": (2, 3)}


if __name__ == "__main__":
    torch.manual_seed(0)
    record = samebits.check_function(**example(flawed), checks=["neighbours"])
    print("flawed:", record.checks["neighbours"].witness.text)
    record = samebits.assert_invariant(**example(cured))
    print("cured: same for", record.checks["batch"].cover)
