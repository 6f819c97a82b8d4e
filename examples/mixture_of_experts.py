"""A mixture of experts in which a busy expert splits its sums, so a token feels its neighbours.

Run it with `python examples/mixture_of_experts.py`.
"""

import torch

import samebits
from samebits_kernels import cpu

TOP_K = 2


def mixture(x, router, experts, multiply):
    """x[M, H], router[H, E], experts[E, H, H]. Returns the output and each token's experts."""
    weights, chosen = cpu.softmax(cpu.matmul(x, router).float()).topk(TOP_K)
    slots = x.new_zeros(len(x), TOP_K, x.shape[1], dtype=torch.float32)
    for number, expert in enumerate(experts):
        tokens, slot = (chosen == number).nonzero(as_tuple=True)
        if len(tokens):
            slots[tokens, slot] = multiply(x[tokens].float(), expert.float())
    return sum((slots * weights[..., None]).unbind(1)).to(x.dtype), chosen


def split_k_when_busy(a, b):
    if len(a) <= 24:
        return cpu.matmul(a, b)
    halves = zip(a.chunk(2, 1), b.chunk(2, 0), strict=True)
    return sum(cpu.matmul(*half) for half in halves)


def flawed(x, router, experts):
    return mixture(x, router, experts, split_k_when_busy)


def cured(x, router, experts):
    """The order of a sum is fixed by the expert's shape, never by its load."""
    return mixture(x, router, experts, cpu.matmul)


def example(fn, hidden=32, count=4):
    x, router = torch.randn(8, hidden), torch.randn(hidden, count) / 4
    experts = torch.randn(count, hidden, hidden) / hidden**0.5
    return {"fn": fn, "args": (x.bfloat16(), router.bfloat16(), experts.bfloat16())}


if __name__ == "__main__":
    torch.manual_seed(0)
    record = samebits.check_function(**example(flawed), checks=["batch", "neighbours"])
    print("flawed:", record.checks["batch"].witness.text)
    print("flawed:", record.checks["neighbours"].witness.text)
    record = samebits.assert_invariant(**example(cured))
    print("cured: same for", record.checks["batch"].cover)
