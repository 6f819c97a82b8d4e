"""Fused add+RMSNorm, in place, whose block size follows the number of tokens.

Run it with `python examples/fused_add_rmsnorm.py`.
"""

import torch

import samebits


def sum_in_lanes(x, lanes):
    """As a thread block sums a row: each lane adds its own terms, and a tree adds the lanes."""
    total = sum(x.unflatten(-1, (-1, lanes)).unbind(-2))
    while total.shape[-1] > 1:
        total = sum(total.chunk(2, -1))
    return total


def add_rmsnorm(x, residual, weight, eps, lanes):
    residual += x
    wide = residual.float()
    mean_square = sum_in_lanes(wide * wide, lanes) / x.shape[-1]
    x.copy_(wide / (mean_square + eps).sqrt() * weight.float())


def flawed(x, residual, weight, eps):
    """Smaller blocks keep a GPU busier when there are many tokens, and change the order."""
    add_rmsnorm(x, residual, weight, eps, lanes=128 if len(x) < 256 else 32)


def cured(x, residual, weight, eps):
    add_rmsnorm(x, residual, weight, eps, lanes=128)


def reference(x, residual, weight, eps):
    residual = residual + x
    return torch.rms_norm(residual, weight.shape, weight, eps), residual


def example(fn, dtype=torch.bfloat16, device="cpu", width=256):
    x, residual = torch.randn(2, 4, width, dtype=dtype, device=device)
    weight = 1 + torch.randn(width, dtype=dtype, device=device) / 8
    args = (x, residual, weight, 1e-5)
    return {"fn": fn, "args": args, "batched": (0, 1), "mutates": (0, 1), "reference": reference}


# These two are what examples/functions.toml names.
def flawed_case(dtype, device, width=256):
    return example(flawed, dtype, device, width)


@samebits.declare(claims="all")
def cured_case(dtype, device, width=256):
    return example(cured, dtype, device, width)


if __name__ == "__main__":
    torch.manual_seed(0)
    record = samebits.check_function(**example(flawed), checks=["batch"])
    print("flawed:", record.checks["batch"].witness.text)
    record = samebits.assert_invariant(**example(cured))
    print("cured: same for", record.checks["batch"].cover)
