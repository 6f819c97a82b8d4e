"""The order that `explain` gives is the one that a kernel has, or it gives none."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import ordered_kernels as k
import pytest
import torch

from samebits._bench.explain import orders
from samebits._bench.explain.host import ExplainHost
from samebits._bench.explain.tree import recover_tree
from samebits._core.suites.shapes import resolve_shape
from samebits._report.explain.explanation import obstacle_text, order_text
from samebits._report.explain.order import _in_order

ROUNDED = "in fp32, products rounded to fp32 first"


def recovered(kernel, dtype="fp32", shape="k=64,n=48", sizes=(1, 2, 5), positional=False):
    host = ExplainHost("matmul", kernel, dtype, resolve_shape("matmul", shape), "cpu")
    result = host.recover(list(sizes), positional, 600)
    return SimpleNamespace(
        order=order_text(result), reason=obstacle_text(result), replayed=result.replayed
    )


def with_tail(terms):
    return k.chain([k.lanes(8, k.pairwise)(terms[:64]), *terms[64:]])


def peeled(terms):
    return k.lanes(4, k.folded)([k.chain(terms[:5]), *terms[5:]])


def swapped_pairs(terms):
    return k.chain([terms[i ^ 1] for i in range(len(terms))])


@pytest.mark.parametrize(
    ("order", "depth", "words"),
    [
        (k.chain, 64, "left to right"),
        (k.backward, 64, "right to left"),
        (k.pairwise, 50, "pairwise"),
        (k.folded, 64, "pairwise, folding in half"),
        (k.blocks(16), 64, "4 parts of 16, each left to right, added left to right"),
        (k.blocks(32, k.backward), 64, "2 parts of 32, each right to left, added together"),
        (
            k.blocks(16, outer=k.pairwise),
            71,
            "5 parts of 16 (the last has 7), each left to right, added pairwise",
        ),
        (k.blocks(8, k.pairwise), 64, "8 parts of 8, each pairwise, added left to right"),
        (k.lanes(8), 67, "8 lanes (k mod 8), each left to right, added left to right"),
        (k.lanes(8, k.pairwise), 64, "8 lanes (k mod 8), each left to right, added pairwise"),
        (
            k.blocks(32, k.lanes(4, k.pairwise)),
            96,
            "3 parts of 32, each [4 lanes (k mod 4), each left to right, added pairwise], "
            "added left to right",
        ),
        (
            with_tail,
            67,
            "the first 64 terms [8 lanes (k mod 8), each left to right, added pairwise], "
            "then the last 3 one at a time",
        ),
        (
            peeled,
            64,
            "4 lanes (k mod 4; one takes the first 5 terms), each left to right, "
            "added pairwise, folding in half",
        ),
        (swapped_pairs, 64, "one at a time, in the order 0, 1, 3, 2, 5, 4, 7, 6, …"),
    ],
)
def test_each_order_is_named(order, depth, words):
    found = recovered(k.summing(order), shape=f"k={depth},n=48")
    assert found.order == f"{words}; {ROUNDED}", found.reason
    assert found.replayed == (1, 2, 5)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bits_hold_neither_large_counts_nor_huge_terms(dtype):
    found = recovered(k.summing(k.blocks(280)), dtype, "k=600,n=200", [1])
    assert found.order.startswith("3 parts of 280 (the last has 40), each left to right, added le")


def test_probes_go_in_the_rows_when_columns_are_few():
    found = recovered(k.split_k, "fp16", "k=64,n=1", [1, 100])
    assert found.order.startswith("4 parts of 16,")


def rounded_parts(terms):
    return k.blocks(16, lambda part: k.chain(part).bfloat16().float())(terms)


@pytest.mark.parametrize(
    ("kernel", "dtype", "words"),
    [
        (k.fused_multiply_add, "fp32", "left to right; in fp32, by FMA"),
        (k.summing(k.backward, torch.float64), "fp32", "right to left; in fp64"),
        (k.summing(k.chain, torch.bfloat16), "bf16", "in bf16, products rounded to bf16 first"),
        (k.summing(k.chain, torch.float16), "fp16", "in fp16, products rounded to fp16 first"),
        (
            k.summing(k.chain, products=torch.bfloat16),
            "bf16",
            "fp32, products rounded to bf16 first",
        ),
        (k.summing(rounded_parts), "bf16", "in bf16 for 4 of the partial sums (from 16 terms)"),
    ],
)
def test_where_it_rounds_is_measured(kernel, dtype, words):
    found = recovered(kernel, dtype)
    assert found.order and found.order.endswith(words), found


@pytest.mark.parametrize(
    ("dtype", "depth", "options", "words"),
    [
        ("bf16", 65, {}, "fused groups of 16, left to right; in fp32, each group aligned to 25"),
        (
            "fp16",
            64,
            {"group": 8, "bits": 24},
            "of 8, left to right; in fp32, each group aligned to 24",
        ),
        (
            "bf16",
            96,
            {"part": 32},
            "3 parts of 32, each [fused groups of 16, left to right], added l",
        ),
        ("bf16", 64, {"part": 16}, "4 parts of 16, each one fused group, added left to right"),
    ],
)
def test_a_tensor_cores_groups(dtype, depth, options, words):
    found = recovered(partial(k.tensor_core, **options), dtype, f"k={depth},n=48")
    assert found.order and words in found.order, found


def test_rows_and_columns_of_one_call_may_differ():
    chain, lanes = "left to right", "8 lanes (k mod 8), each left to right, added pairwise"
    found = recovered(k.last_rows_differ, "bf16", sizes=[9, 10], positional=True)
    assert found.order == f"rows 0–7: {chain}; in fp32. rows 8–9: {lanes}; in fp32"
    found = recovered(k.last_columns_differ, "bf16")
    assert found.order == f"columns 0–44: {chain}; in fp32. columns 45–47: {lanes}; in fp32"


@pytest.mark.parametrize(
    ("kernel", "dtype", "words"),
    [
        (k.exact, "fp32", "an exact sum, rounded once"),
        (k.summing(k.chain, torch.float64), "fp16", "no term is lost beside one 2^39 times"),
        (k.summing(k.compensated), "fp32", "no fixed tree"),
        (k.summing(k.by_magnitude), "fp32", "no fixed tree"),
        (k.summing(k.shuffled), "fp32", "between identical calls"),
        (k.by_first_value, "fp32", "does not replay"),
        (k.by_each_rows_values, "bf16", "does not replay"),
        (lambda a, b: k.left_to_right(a, b) * 0, "fp32", "no fixed tree"),
        (lambda a, b: k.left_to_right(a.bfloat16().float(), b), "fp32", "does not replay"),
        (partial(k.tensor_core, bits=20), "bf16", "does not replay"),
        (k.by_size, "fp32", "found at M = 1 does not replay at M = 5"),
        (k.left_to_right, "fp8", "fp8"),
    ],
)
def test_no_order_is_given_unless_it_replays(kernel, dtype, words):
    found = recovered(kernel, dtype, "k=32,n=16")
    assert found.order is None and words in found.reason, found


def test_the_replay_catches_one_misplaced_term(monkeypatch):
    wrong = [(0, term) for term in (*range(1, 40), 41, 40, *range(42, 64))]
    monkeypatch.setattr(orders, "recover_tree", lambda *_: tuple(wrong))
    assert "does not replay" in recovered(k.left_to_right, "bf16").reason


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_is_recovered(seed):
    """Here a sum is modelled: a huge operand absorbs all the others of its addition."""
    rng, terms = random.Random(seed), [1, 2, 3, 7, 40, 300][seed % 6]
    slots, steps = list(range(terms)), []
    while len(slots) > 1:
        steps.append(tuple(sorted(rng.sample(slots, min(len(slots), rng.choice([2, 2, 2, 5]))))))
        slots = [slot for slot in slots if slot not in steps[-1][1:]]

    def sums(probes):
        x = np.zeros((terms, len(probes)))
        for column, probe in enumerate(probes):
            for where, value in probe:
                x[where, column] = value
        for step in map(list, steps):
            huge = abs(x[step]) > 1e9
            x[step[0]] = np.where(huge.any(0), (x[step] * huge).sum(0), x[step].sum(0))
        return torch.from_numpy(x[0]).bfloat16().double().numpy()

    assert recover_tree(sums, terms, 2.0**100, 1.0) == _in_order(steps)
