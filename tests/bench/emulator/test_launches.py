"""Finding a launcher's switches. Launches are skipped, so nothing here is compiled."""

import pytest
import torch
import triton
import triton.language as tl
from triton import cdiv

import samebits
from samebits._bench.emulator import Launch, switches, watching_launches

X = torch.zeros(1)


@pytest.fixture(autouse=True)
def h100():
    with samebits.emulate("h100"):
        yield


@triton.jit(do_not_specialize=["value"])
def _kernel(x_ptr, value, MODE: tl.constexpr = 0):
    tl.static_assert(False)


@triton.jit
def _specialised(x_ptr, rows):
    tl.static_assert(False)


def splits(rows):
    return max(1, 8 // cdiv(rows, 64))


LAUNCHERS = {
    "nothing": (lambda n: None, []),
    "a program for each row": (lambda n: _kernel[(n,)](X, 3 * n), [2]),
    "tiles": (lambda n: _kernel[(cdiv(n, 128),)](X, 0), [129]),
    "persistent": (lambda n: _kernel[(min(132, 7 * cdiv(n, 16)),)](X, 0), [17, 289]),
    "divisibility": (lambda n: _specialised[(1,)](X, n), [2, 16]),
    "rows by occupancy": (lambda n: _kernel[(1,)](X, 0, min(cdiv(n, 264), 2)), [265]),
    "warps": (lambda n: _kernel[(1,)](X, 0, num_warps=8 if n <= 4 else 1), [5]),
    "splits in a scalar": (lambda n: _kernel[(1,)](X, splits(n)), [65, 129, 257]),
    "splits folded into the grid": (
        lambda n: _kernel[(n * (1 + 3 * (n >= 300)),)](X, 0),
        [2, 300, 301],
    ),
    "a binary for each size": (
        lambda n: _kernel[(1,)](X, 0, n, num_warps=8 if n <= 300 else 1),
        [*range(2, 18), 301],
    ),
    "a second kernel": (lambda n: n > 700 and _specialised[(1,)](X, 5), [701]),
    "a launch for each chunk": (
        lambda n: [_kernel[(1,)](X, 0) for _ in range(cdiv(n, 300))],
        [301],
    ),
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_each_kind_of_change_is_found_once(name):
    run, expected = LAUNCHERS[name]
    assert switches(run, range(1, 800)) == expected


def test_a_number_that_never_settles_adds_few_switches():
    assert len(switches(lambda n: _kernel[(1,)](X, n * n), range(1, 800))) == 8


def test_a_skipped_launch_is_described():
    with watching_launches(skip=True) as launches:
        _kernel[lambda meta: (meta["value"], 2)](X, 7, MODE=3)
    assert launches == [Launch("_kernel", launches[0].binary, (7, 2, 1), (7,), False)]


def test_skipped_autotuning_shows_each_choice_and_leaves_no_trace():
    tuned = triton.autotune([triton.Config({"MODE": mode}) for mode in range(3)], ["value"])(
        _kernel
    )
    with watching_launches(skip=True) as launches:
        switches_found = switches(lambda n: tuned[(1,)](X, n), range(1, 50))
        for n in range(1, 50):
            tuned[(1,)](X, n)
    binaries = [launch.binary for launch in launches]
    assert {binaries.index(binary) + 1 for binary in binaries} <= {1, *switches_found}
    assert len(set(binaries)) == 3 and not tuned.cache
