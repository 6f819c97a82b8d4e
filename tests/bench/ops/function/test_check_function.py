"""Each check, the cover, the caller's tensors, and mistakes in describing a function."""

import itertools
import re
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import torch
from function_testing import SMALL, check, differing, normal, total, verdicts

import samebits
from samebits._core.suites.checks import CHECKS

X = normal(3, 16)


def row_sum(x, flip=False):
    return total(x, flip).to(x.dtype)


def rowwise(x, flips):
    return torch.where(flips, total(x, True), total(x)).to(x.dtype)


CALLS = itertools.count()
FLAWS = {
    "rerun": lambda x: row_sum(x, next(CALLS) % 4 == 0),
    "threads": lambda x: row_sum(x, torch.get_num_threads() == 2),
    "layout": lambda x: row_sum(x, not x.is_contiguous()),
    "batch": lambda x: row_sum(x, len(x) == 9),
    "position": lambda x: rowwise(x, torch.arange(len(x)) == 2),
    "neighbours": lambda x: row_sum(x, bool(x.abs().max() > 50)),
}


@pytest.mark.parametrize("name", FLAWS)
def test_each_check_finds_its_flaw(name):
    assert verdicts(check(row_sum, X, checks=name)) == {name: "same"}
    assert verdicts(check(FLAWS[name], X, checks=name)) == {name: "differs"}


def test_the_record_is_like_any_other():
    record = check(row_sum, X, checks="batch", sweep=SMALL | {"timed_seconds": 0.001})
    assert record.case == "function/test_check_function:row_sum/bf16/rows=3,width=16"
    assert record.checks["batch"].cover.startswith("M ≤ 9 (4 sizes), and for the fp32-widened")
    assert {(timing.unit, timing.vs_torch) for timing in record.timings} == {("GB/s", None)}
    assert msgspec.json.decode(msgspec.json.encode(record), type=samebits.Record) == record


@pytest.mark.parametrize(
    ("flips", "edge"),
    [(lambda m: 97 <= m <= 104, "96 to 97"), (lambda m: m > 8000, "8000 to 8001")],
)
def test_the_default_sweep_finds_bands_and_thresholds(flips, edge):
    record = check(lambda x: row_sum(x, flips(len(x))), X[:1].float(), checks="batch", sweep=None)
    assert edge in record.checks["batch"].witness.text


def test_widening_shows_what_bf16_rounds_away():
    exact = X.round()  # whose sums are exact until their low bits are filled

    def flawed(x):
        return row_sum(x, len(x) > 4)

    witness = check(flawed, exact, checks="batch").checks["batch"].witness
    assert witness.text.endswith("from 4 to 5, in the fp32-widened arguments")
    narrow = check(flawed, exact, checks="batch", sweep=SMALL | {"widen_args": False})
    assert (verdicts(narrow), "in bf16 only" in narrow.reason) == ({"batch": "same"}, True)


class Weight(torch.nn.Parameter):
    """As engines have, to carry a loader."""


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = Weight(normal(16))

    def forward(self, x):
        assert x.dtype == self.weight.dtype
        return row_sum(x * self.weight, len(x) > 4)


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: lambda x: layer(x)])
def test_weights_that_it_holds_are_widened_in_a_copy(wrap):
    layer = Layer()
    assert "widened" in check(wrap(layer), X, checks="batch").checks["batch"].witness.text
    assert layer.weight.dtype == torch.bfloat16


def only_bf16(x):
    assert x.dtype == torch.bfloat16, "bf16 only"
    return row_sum(x)


def blind_to_dtype(x):
    noise = x.contiguous().view(torch.bfloat16).flatten()[: x.numel()].view(x.shape)
    return noise.nan_to_num(0, 0, 0).to(x.dtype)


@pytest.mark.parametrize(
    ("fn", "why"),
    [
        (only_bf16, "AssertionError: bf16 only"),
        (lambda x: row_sum(x).bfloat16(), "still rounds"),
        (blind_to_dtype, "other values"),
    ],
)
def test_a_verdict_in_bf16_alone_says_so(fn, why):
    record = check(fn, X, checks="batch")
    assert verdicts(record) == {"batch": "same"}
    assert record.checks["batch"].cover.endswith("in bf16 only") and why in record.reason


def test_a_flaw_that_only_the_bf16_path_has_is_found_from_one_row():
    weight = normal(64, 128, dtype=torch.float32)

    def flawed(x):
        flip = x.dtype == torch.bfloat16 and len(x) > 40
        return total(x.float()[:, None] * weight, flip).to(x.dtype)

    record = check(flawed, normal(1, 128), checks="batch", sweep=SMALL | {"batch": [128]})
    assert differing(record) == {"batch"}


def test_the_witness_names_the_output_and_counts_its_own_ulps():
    def flawed(x):
        second = x.clone()
        second.view(torch.int16)[:, 5] += len(x) > 4
        return torch.full((len(x),), 2**62), second

    result = check(flawed, X, checks="batch", sweep=SMALL | {"widen_args": False}).checks["batch"]
    assert result.witness.text.startswith("row 0 of output 1 changes")
    assert (result.witness.column, result.max_ulp, result.witness.command) == (5, 1, None)


@pytest.mark.parametrize("x", [torch.zeros(2, 40), torch.ones(1, 40), X.double(), X.to(torch.int8)])
def test_any_example_will_do(x):
    def tenths(x, most):
        return total(x / 10, len(x) > most)

    assert verdicts(check(partial(tenths, most=99), x, checks="batch")) == {"batch": "same"}
    record = check(partial(tenths, most=4), x, checks="batch")
    assert differing(record) == {"batch"} and record.kernel.endswith("tenths")


def test_each_run_of_a_graph_begins_with_the_arguments_unwritten(monkeypatch):
    def thrice(run, trusted):
        run()[0].fill_(torch.nan)
        run()
        return run()

    def add(x, total):
        total += x

    monkeypatch.setattr("samebits._core.cuda.replayed", thrice)
    monkeypatch.setitem(CHECKS, "graph", replace(CHECKS["graph"], needs=None))
    assert verdicts(check(add, X, X, batched=(0, 1), mutates=1, checks="graph")) == {
        "graph": "same"
    }
    assert differing(check(FLAWS["rerun"], X, checks="graph")) == {"graph"}


def test_the_last_bit_of_a_large_integer_counts():
    record = check(lambda x: torch.full((len(x),), 2**62 + (len(x) > 4)), X, checks="batch")
    assert differing(record) == {"batch"}


def test_what_is_written_in_place_is_compared():
    def flawed(x, state):
        state += row_sum(x, len(x) > 4)
        return x

    record = check(flawed, X, normal(3), batched=(0, 1), mutates=1, checks="batch")
    assert "of argument 1 changes" in record.checks["batch"].witness.text


def test_variants():
    variants = {"same": lambda x: row_sum(x), "tp=2": lambda x: row_sum(x, len(x) > 4)}
    record = check(row_sum, X, variants=variants, checks=["batch", "variants"])
    assert differing(record) == {"variants"}
    assert "in the variant 'tp=2' (M = 5)" in record.checks["variants"].witness.text
    del variants["tp=2"]
    assert verdicts(check(row_sum, X, variants=variants, checks="variants")) == {"variants": "same"}


def test_a_variant_may_return_what_the_function_writes():
    def in_place(x):
        x *= 3

    for factor, verdict in ((3, "same"), (4, "differs")):
        variants = {"pure": lambda x, factor=factor: x * factor}
        record = check(in_place, X, mutates=0, variants=variants, checks="variants")
        assert verdicts(record) == {"variants": verdict}


@pytest.mark.parametrize("mutates", [(), (0, 1, 2)])
def test_the_callers_tensors_never_change(mutates):
    def vandal(x, weight, state):
        for tensor in (x, weight, state["count"]):
            tensor.data += 1  # which leaves the version as it was
        return x

    with torch.inference_mode():
        args = normal(3, 4), normal(4), {"count": torch.zeros(1)}
        record = check(vandal, *args, mutates=mutates, reference=vandal, variants={"v": vandal})
    assert args[0].equal(normal(3, 4)) and args[1].equal(normal(4)) and not args[2]["count"]
    if mutates:
        assert not differing(record) and "argument 1 and argument 2" in record.reason
    else:
        assert record.status == "error" and "add 0 to mutates" in record.reason


def test_a_write_at_some_sizes_only_is_seen():
    record = check(lambda x, w: x * (w.add_(1) if len(x) == 9 else w), X, normal(16))
    assert record.status == "error" and "wrote to argument 1" in record.reason


@pytest.mark.parametrize(("write", "largest"), [("index_copy_", 9), ("index_add_", 3)])
def test_rows_that_address_a_shared_cache_never_collide(write, largest):
    def store(x, slots, cache):
        return getattr(cache, write)(0, slots, x)[slots]

    args = X, torch.tensor([4, 0, 2]), normal(5, 16)
    record = check(store, *args, batched=(0, 1), mutates=2)
    assert not differing(record) and max(record.checks["batch"].sizes) == largest
    assert max(record.checks["neighbours"].sizes) == 3
    assert (largest > 3) or "give a larger example" in record.checks["batch"].reason


def test_the_order_of_the_examples_axes_is_kept():
    def insists(x):
        assert x.transpose(1, 2).is_contiguous()
        return row_sum(x)

    result = check(insists, normal(3, 4, 2).transpose(1, 2), checks="batch").checks["batch"]
    assert (result.verdict, result.declined) == ("same", 0)


def taking(takes, flips=lambda m: False, error=NotImplementedError):
    def function(x):
        if not takes(len(x)):
            raise error("not this size")
        return row_sum(x, flips(len(x)))

    return function


def declines_batches_in_bf16(x):
    return taking(lambda m: m in (1, 3) or x.dtype == torch.float32)(x)


def test_sizes_that_it_refuses_are_declined(capsys):
    fn = taking(lambda m: m < 9)
    result = samebits.assert_invariant(fn, (X,), sweep=SMALL).checks["batch"]
    assert (result.verdict, max(result.sizes), "not this size" in result.reason) == (
        "same",
        5,
        True,
    )
    assert "declined" in capsys.readouterr().err


def test_the_smallest_batch_that_it_takes_is_the_base():
    fn = taking(lambda m: m % 8 == 0, lambda m: m > 16)
    record = check(fn, normal(16, 16), checks="batch", sweep=SMALL | {"batch": [1, 8, 24]})
    assert "from 8 to 24" in record.checks["batch"].witness.text and "below 8" in record.reason


@pytest.mark.parametrize(
    ("fn", "problem"),
    [
        (taking(lambda m: m == 3), "batch was skipped"),
        (taking(lambda m: m == 3, error=ValueError), "for a batch of 1, the function raised Value"),
        (taking(lambda m: m < 9, error=IndexError), "error: the function raised IndexError"),
        (taking(lambda m: m in (1, 3)), "batch was barely tried"),
        (lambda x: torch.full_like(x, torch.nan), "batch was skipped: no output was finite"),
        (torch.zeros_like, "batch was skipped: its outputs are all zero"),
        (declines_batches_in_bf16, "batch was barely tried"),
        (lambda x: (x, torch.full_like(x, torch.nan)), "no value of output 1 is finite"),
        (FLAWS["batch"], "batch differs: row"),
        (lambda x: x[:5], "not batch-first"),
    ],
)
def test_the_assertion_fails_unless_it_was_shown(fn, problem):
    with pytest.raises(AssertionError, match=problem):
        samebits.assert_invariant(fn, (X,), sweep=SMALL)


def test_outputs_that_are_not_finite_show_beside_the_verdict(capsys):
    def masked(x):
        return x.masked_fill(torch.arange(16) > 9, -torch.inf)

    record = samebits.assert_invariant(masked, (X,), reference=masked, sweep=SMALL)
    assert record.accurate and "outputs not finite" in capsys.readouterr().err


def pair(x, scale=1.0):
    return x * 1000, (total(x.abs()) * scale).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("reference", [pair, lambda x: (x.double() * 1e3, x.double().abs().sum(1))])
def test_each_output_is_judged_by_itself(dtype, reference):
    x = X.to(dtype) / 3
    assert check(pair, x, reference=reference, checks="rerun").accurate
    for scale in (1.03, torch.nan):
        wrong = check(lambda x, s=scale: pair(x, s), x, reference=reference, checks="rerun")
        assert wrong.accurate is False and wrong.accuracy.worst.endswith("in output 1")


def test_accuracy_covers_other_sizes_and_says_what_it_left_out():
    def wrong_when_large(x):
        return pair(x * (1 + (len(x) > 4)))

    record = check(wrong_when_large, X, reference=lambda x: x * 1000, checks="rerun")
    assert record.accurate is False and "does not give output 1" in record.reason


W = normal(16, 5)


@pytest.mark.parametrize(
    ("fn", "args", "options", "message"),
    [
        (torch.mm, (X, W), {"batched": 2}, "batched holds 2, which is not the place"),
        (torch.mm, (X, W), {"mutates": [-1]}, "mutates holds -1"),
        (torch.mm, (X, W), {"batched": ()}, "batched is empty"),
        (torch.mul, (X, 2.0), {"batched": (0, 1)}, "argument 1 is float, not a tensor"),
        (torch.mul, (X, torch.tensor(2.0)), {"batched": 1}, "argument 1 has the shape ()"),
        (torch.mm, (X[:0], W), {}, "argument 0 has the shape (0, 16)"),
        (torch.mm, (X, W), {"batched": (0, 1)}, "first axis of 3, and argument 1 of 16"),
        (torch.mm, (X, W), {"batched": 1}, "It works with batched=(0,)"),
        (torch.mm, (normal(16, 16), W), {"batched": (0, 1)}, "It works with batched=(0,)"),
        (torch.add, (X, X), {}, "It works with batched=(0, 1)"),
        (torch.dstack, ([X, X[:2]],), {}, "the batch axes are unequal"),
        (lambda x, y: torch.cat([x, y], 1), (X, X), {}, "It works with batched=(0, 1)"),
        (torch.t, (X,), {}, "the output is not batch-first: its shape is (16, 3)"),
        (torch.t, (normal(4, 4),), {}, "not batch-first: its shape is (4, 1) for a batch of 1"),
        (lambda x: (x, x.sum()), (X,), {}, "output 1 is not batch-first"),
        (lambda x: x @ x.T, (X,), {}, "Only the batch and token axes may vary"),
        (lambda x: x.tolist(), (X,), {}, "returned float, not a tensor"),
        (lambda x: None, (X,), {}, "no rows to compare"),
        (row_sum, {"x": X}, {}, "args is a tuple"),
        ("row_sum", (X,), {}, "fn must be a function"),
        (row_sum, (X,), {"variants": [row_sum]}, "variants is a dict"),
        (row_sum, (X,), {"variants": {"v": total}}, "the variant 'v' has rows of shape ()"),
        (row_sum, (X,), {"reference": torch.abs}, "the reference gave shape (3, 16)"),
        (row_sum, (X,), {"reference": torch.mm}, "the reference raised TypeError"),
        (row_sum, (X,), {"checks": ["chain"]}, "unknown function check 'chain'"),
    ],
)
def test_a_mistake_is_named(fn, args, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        samebits.check_function(fn, args, **options, sweep=SMALL)
