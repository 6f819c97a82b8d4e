"""Matmuls whose order of summation is known, because it is written out here."""

import math
import os
import random
import signal
from functools import partial, reduce

import numpy as np
import torch

from samebits import declare
from samebits._bench.adapters.stock_attention import eager
from samebits._bench.emulator.tensor_core import TensorCore, fma_chain, multiply_add
from samebits._core.errors import NotEmulated


def chain(terms):
    return reduce(torch.add, terms)


def backward(terms):
    return chain(terms[::-1])


def pairwise(terms):
    while len(terms) > 1:
        terms = [chain(terms[i : i + 2]) for i in range(0, len(terms), 2)]
    return terms[0]


def folded(terms):
    half = len(terms) // 2
    return folded(list(map(torch.add, terms[:half], terms[half:]))) if half else terms[0]


def blocks(size, inner=chain, outer=chain):
    return lambda terms: outer([inner(terms[i : i + size]) for i in range(0, len(terms), size)])


def lanes(count, outer=chain):
    return lambda terms: outer([chain(terms[lane::count]) for lane in range(count)])


def summing(order, accumulator=torch.float32, products=None):
    def matmul(a, b):
        wide = products or accumulator
        terms = (a.T[:, :, None].to(wide) * b[:, None].to(wide)).to(accumulator)
        return order(list(terms)).to(a.dtype)

    return matmul


left_to_right, in_lanes = summing(chain), summing(lanes(8, pairwise))
split_k = summing(blocks(16))


def fused_multiply_add(a, b):
    zeros = np.zeros((len(a), b.shape[1]), np.float32)
    return torch.from_numpy(fma_chain(a.numpy(), b.contiguous().numpy(), zeros))


def tensor_core(a, b, group=16, bits=25, part=2**20):
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[a.dtype]
    zeros = np.zeros((len(a), b.shape[1]), np.float32)
    parts = zip(a.float().split(part, 1), b.float().split(part), strict=True)
    run = partial(multiply_add, TensorCore(group, bits), c=zeros, a_format=name, b_format=name)
    return chain([torch.from_numpy(run(x.numpy(), y.numpy())) for x, y in parts]).to(a.dtype)


def exact(a, b):
    sums = [
        [math.fsum(row * column) for column in b.double().numpy().T] for row in a.double().numpy()
    ]
    return torch.tensor(sums, dtype=torch.float64).to(a.dtype)


def compensated(terms):
    total = error = torch.zeros_like(terms[0])
    for term in terms:
        term = term - error
        total, error = total + term, (total + term - total) - term
    return total


def by_magnitude(terms):
    terms = torch.stack(terms)
    return chain(list(terms.gather(0, terms.abs().argsort(dim=0, stable=True))))


def shuffled(terms):
    return chain(random.sample(terms, len(terms)))


at_random = summing(shuffled)


def by_size(a, b):
    """A narrow band, and a return to the first bits."""
    m = len(a)
    return (split_k if m <= 4 or m > 1500 else in_lanes if m == 77 else left_to_right)(a, b)


def last_rows_differ(a, b):
    whole = len(a) // 4 * 4
    return torch.cat([left_to_right(a[:whole], b), in_lanes(a[whole:], b)])


def last_columns_differ(a, b):
    return torch.cat([left_to_right(a, b[:, :-3]), in_lanes(a, b[:, -3:])], 1)


def by_first_value(a, b):
    return (split_k if a[0, 0] > 0 else left_to_right)(a, b)


def by_each_rows_values(a, b):
    return torch.where(a[:, :1] > a[:, 1:2], split_k(a, b), left_to_right(a, b))


def unreliable(a, b):
    m = len(a)
    if m == 3:
        raise NotImplementedError("no path for 3 rows")
    if m == 9:
        raise RuntimeError("<b>nine</b>")
    if m == 17:
        os.kill(os.getpid(), signal.SIGKILL)
    return left_to_right(a, b) * (math.nan if m == 5 else 1)


@declare(claims="batch")
def boastful(a, b):
    return by_size(a, b)


def not_emulated_at_9(a, b):
    if len(a) == 9:
        raise NotEmulated("%clock")
    return left_to_right(a, b)


def declines(a, b):
    raise NotImplementedError("never")


def rmsnorm(x, weight, eps):
    squares = list(x.float().square().T)
    total = (lanes(4) if 20 <= len(x) < 23 else chain)(squares)[:, None]
    return (x * torch.rsqrt(total / x.shape[1] + eps) * weight).to(x.dtype)


def attention(q, k, v, mask):
    """One request at a time. From 6 of them, a decode step takes its keys in reverse."""
    if len(q) >= 6 and q.shape[2] == 1:
        k, v, mask = k.flip(2), v.flip(2), mask.flip(3)
    requests = zip(q.split(1), k.split(1), v.split(1), mask.split(1), strict=True)
    return torch.cat([eager(*(x.clone() for x in request)) for request in requests])
