"""Small functions whose order of summation is known, and a sweep that suits them."""

import torch

import samebits

SMALL = {"batch": [1, 2, 5, 9], "sizes": [1, 3, 6], "reruns": 2, "threads": [2], "timed_seconds": 0}


def normal(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def total(x, flip=False):
    """Over the last axis in fp32, left to right, or else right to left."""
    terms = x.float().unbind(-1)
    return sum(reversed(terms) if flip else terms)


def steady(x):
    return False


def past(rows):
    """Says when a flawed twin changes its order."""
    return lambda x: len(x) > rows


def check(fn, *args, sweep=SMALL, **options):
    return samebits.check_function(fn, args, sweep=sweep, **options)


def verdicts(record):
    assert record.status == "ok", (record.reason, record.traceback)
    return {name: result.verdict for name, result in record.checks.items()}


def differing(record):
    return {name for name, verdict in verdicts(record).items() if verdict == "differs"}
