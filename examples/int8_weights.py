"""int8 weights, with one kernel for a few rows and another for many.

Run it with `python examples/int8_weights.py`.
"""

import torch

import samebits
from samebits_kernels import cpu


def scale_the_sum(x, weight, scales):
    """x[M, K], weight[N, K] in int8, scales[N]."""
    return (cpu.matmul(x.float(), weight.float().T) * scales).to(x.dtype)


def scale_the_weight(x, weight, scales):
    return cpu.matmul(x.float(), (weight.float() * scales[:, None]).T).to(x.dtype)


def flawed(x, weight, scales):
    """Past 32 rows it pays to dequantise once, which rounds at another point."""
    return (scale_the_sum if len(x) <= 32 else scale_the_weight)(x, weight, scales)


cured = scale_the_sum


def reference(x, weight, scales):
    return x @ (weight * scales[:, None]).to(x.dtype).T


def example(fn, k=64, n=32):
    full = torch.randn(n, k) / k**0.5
    scales = full.abs().amax(1) / 127
    weight = (full / scales[:, None]).round().to(torch.int8)
    return {
        "fn": fn,
        "args": (torch.randn(1, k).bfloat16(), weight, scales),
        "reference": reference,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    record = samebits.check_function(**example(flawed), checks=["batch"])
    print("flawed:", record.checks["batch"].witness.text)
    record = samebits.assert_invariant(**example(cured))
    print("cured: same for", record.checks["batch"].cover)
