"""A decaying scan, as in Mamba, whose prefill works in chunks while its decode does not.

Run it with `python examples/chunked_scan.py`.
"""

import torch

import samebits


def cured(x, decay, state):
    """x[B, L, D], decay[B, L, 1] and state[B, D]. Token by token, no cut can change a bit."""
    outs = []
    for value, kept in zip(x.float().unbind(1), decay.unbind(1), strict=True):
        state = state * kept + value
        outs.append(state)
    return torch.stack(outs, 1).to(x.dtype), state


def flawed(x, decay, state):
    """Each chunk is scanned from zero, as on a GPU, and the earlier state is added afterwards."""
    outs = []
    for values, kept in zip(x.float().split(16, 1), decay.split(16, 1), strict=True):
        local, _ = cured(values, kept, torch.zeros_like(state))
        outs.append(local + state[:, None] * kept.cumprod(1))
        state = outs[-1][:, -1]
    return torch.cat(outs, 1).to(x.dtype), state


def example(fn):
    args = torch.randn(2, 4, 16).bfloat16(), 1 - torch.rand(2, 4, 1) / 4, torch.zeros(2, 16)
    return {"fn": fn, "args": args, "sequence": (0, 1), "state": 2}


if __name__ == "__main__":
    torch.manual_seed(0)
    record = samebits.check_function(**example(flawed), checks=["cache"])
    print("flawed:", record.checks["cache"].witness.text)
    record = samebits.assert_invariant(**example(cured), sweep="quick")
    print("cured: same for", record.checks["cache"].cover)
