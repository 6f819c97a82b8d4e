"""Slow twins of the CPU kernels in NumPy, each written from the order that its docstring states."""

import math

import numpy as np
import torch

f32, f64 = np.float32, np.float64


def fma(x, y, z):
    """x * y + z in fp32, rounded once. An inexact fp64 sum is made odd, or it would round twice."""
    product, z = np.broadcast_arrays(f32(x).astype(f64) * f32(y).astype(f64), f32(z).astype(f64))
    total = product + z
    lost = (product - (total - (total - product))) + (z - (total - product))
    nudge = (np.abs(lost) > 0) & (total.view(np.int64) % 2 == 0)
    return np.where(nudge, np.nextafter(total, np.copysign(np.inf, lost)), total).astype(f32)


def wide(x):
    return x.float().numpy()


def rounded(x, like):
    standard = np.where(np.isnan(x), np.nan, x)  # each CPU makes its own NaN
    return torch.from_numpy(np.asarray(standard, f32)).to(like.dtype)


def chain(a, b):
    """a[M, K] @ b[K, N], from left to right."""
    total = np.zeros((len(a), b.shape[1]), f32)
    for k in range(a.shape[1]):
        total = fma(a[:, k, None], b[k], total)
    return total


def matmul(a, b):
    x, y, k = wide(a), wide(b), a.shape[1]
    cuts = [slice(p * k // 8, (p + 1) * k // 8) for p in range(8)]
    sums = [chain(x[:, cut], y[cut]) for cut in cuts]
    while len(sums) > 1:
        sums = [left + right for left, right in zip(sums[::2], sums[1::2], strict=True)]
    return rounded(sums[0], a)


def exp(x):
    bounded, rounder = np.maximum(x, f32(-88)), f32(1.5 * 2**23 + 127)
    n = fma(bounded, 1 / math.log(2), rounder) - rounder
    r = fma(n, -1.428606765330187e-06, fma(n, -0.693145751953125, bounded))
    series = f32(0.0013751151)
    for coefficient in (0.008368993, 0.041669544, 0.16666518, 0.49999988, 1, 1):
        series = fma(series, r, coefficient)
    return np.where(x < -87, f32(0), np.ldexp(series, n.astype(np.int32)))


def exponentials(x):
    shifted = x - x.max(-1, keepdims=True)
    terms = exp(shifted)
    whole = np.rint(terms.astype(f64) * 2**40).astype(np.int64).sum(-1, keepdims=True)
    return shifted, terms, whole * 2.0**-40


def softmax(x):
    _, terms, total = exponentials(wide(x))
    return rounded(terms * f32(1 / total), x)


def log_softmax(x):
    shifted, _, total = exponentials(wide(x))
    return rounded(shifted - f32(np.log(total)), x)


def rmsnorm(x, weight, eps):
    rows, width = wide(x), x.shape[1]
    lanes = np.zeros((len(x), 32), f32)
    for part in np.split(np.pad(rows, ((0, 0), (0, -width % 32))), -(-width // 32), 1):
        lanes = fma(part, part, lanes)
    while lanes.shape[1] > 1:
        lanes = np.add(*np.split(lanes, 2, 1))
    return rounded(rows * f32(1 / np.sqrt(lanes.astype(f64) / width + eps)) * wide(weight), x)


def attention(q, k, v, softcap=None):
    """One query q[H, D] over the keys and values [S, Hkv, D] that it sees, in order."""
    out = []
    for head, heads in enumerate(np.split(wide(q), k.shape[1])):
        scores = chain(heads, wide(k)[:, head].T) * f32(1 / math.sqrt(q.shape[1]))
        if softcap:
            scores = f32(softcap * np.tanh(scores.astype(f64) / softcap))
        _, weights, total = exponentials(scores)
        out.append(chain(weights, wide(v)[:, head]) / f32(total) + f32(0))
    return rounded(np.concatenate(out), q)


def linear_attention(q, k, v, g, beta, state):
    out, state = np.zeros(v.shape, f32), state.numpy().copy()
    for request, t, head in np.ndindex(*g.shape):
        query, key, update, log_decay = (wide(x[request, t, head]) for x in (q, k, v, g))
        rate, memory = None if beta is None else wide(beta[request, t, head]), state[request, head]
        if log_decay != 0 or (key.any() and rate != 0):
            decay = f32(np.exp(f64(log_decay)))
            with np.errstate(divide="ignore", over="ignore"):
                least = f32(2.0**-100 / f64(decay))
            memory = np.where(np.abs(memory) < least, f32(0), memory) * decay
            if beta is not None:
                update = (update - chain(key[None], memory)[0]) * rate
            state[request, head] = memory = fma(key[:, None], update, memory)
        out[request, t, head] = chain(query[None], memory)[0]
    return rounded(out, q), torch.from_numpy(state)
