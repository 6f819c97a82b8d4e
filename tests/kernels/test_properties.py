"""What `cpu` and `portable` both promise, over odd shapes."""

from itertools import accumulate

import cpu_twins
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_testing import (
    bits,
    both,
    cancelling,
    draw,
    dtypes,
    indices,
    quick,
    same,
    seeds,
    with_threads,
)

from samebits_kernels import PagedBatch, cpu, portable
from samebits_kernels._dense import paged_from_mask


def assert_rows_stand_alone(kernel, x):
    whole = with_threads(1, kernel, x)
    assert torch.equal(bits(whole), bits(with_threads(2, kernel, x)))
    assert torch.equal(bits(whole), bits(kernel(x.flip(0)).flip(0)))
    misaligned = torch.cat([x.new_zeros(1), x.T.flatten()])[1:].view(x.T.shape).T
    assert torch.equal(bits(whole), bits(kernel(misaligned)))
    for row in {0, len(x) // 2, len(x) - 1}:
        assert torch.equal(bits(whole[row]), bits(kernel(x[row : row + 1])[0]))


def assert_close(out, exact, fp32_terms=0):
    """A few roundings to the dtype, plus the random walk of a sum that is taken in fp32."""
    bound = 4 * torch.finfo(out.dtype).eps + fp32_terms**0.5 * torch.finfo(torch.float32).eps
    assert (out - exact).norm() <= bound * exact.norm().clamp_min(1)


@both
@quick
@given(seeds, dtypes, st.integers(1, 70), st.integers(1, 700), st.integers(1, 200))
def test_matmul(kernels, seed, dtype, m, k, n):
    a, b = cancelling(seed, dtype, m, k, n)
    assert_rows_stand_alone(lambda x: kernels.matmul(x, b), a)
    assert torch.equal(bits(kernels.matmul(a, b)), bits(kernels.matmul(a, b.contiguous())))
    assert_close(kernels.matmul(a.abs(), b.abs()), a.double().abs() @ b.double().abs(), 2 * k)


def test_the_row_comparison_catches_a_change_of_order():
    a, b = cancelling(0, torch.bfloat16, 5, 100, 8)

    def flawed(x):
        return portable.matmul(x, b) if len(x) > 1 else portable.matmul(x.flip(1), b.flip(0))

    with pytest.raises(AssertionError):
        assert_rows_stand_alone(flawed, a)


@quick
@given(seeds, st.integers(1, 40), st.integers(1, 100), st.integers(1, 70))
def test_fp8_matmul(seed, m, k, n):
    a, b = cancelling(seed, torch.bfloat16, m, k, n)
    weight, scale = portable.quantize_fp8(b.T.abs())
    assert_rows_stand_alone(lambda x: portable.matmul_fp8(x, weight.T, scale), a)
    exact = a.double().abs() @ b.double().abs()
    assert (portable.matmul_fp8(a.abs(), weight.T, scale) - exact).norm() < exact.norm() / 8


@both
@quick
@given(seeds, dtypes, st.integers(1, 9), st.integers(1, 300) | st.integers(30_000, 70_000))
def test_row_ops(kernels, seed, dtype, m, width):
    x, weight = 3 * draw(seed, dtype, m, width), draw(seed + 1, dtype, width)
    for name in ("softmax", "log_softmax"):
        kernel = getattr(kernels, name)
        assert_rows_stand_alone(kernel, x)
        assert_close(kernel(x), getattr(torch, name)(x.double(), -1))
        padded = torch.nn.functional.pad(x, (0, 37), value=-torch.inf)
        assert torch.equal(bits(kernel(padded)[:, :width]), bits(kernel(x)))
    assert_rows_stand_alone(lambda rows: kernels.rmsnorm(rows, weight, 1e-5), x)
    exact = torch.rms_norm(x.double(), [width], weight.double(), 1e-5)
    assert_close(kernels.rmsnorm(x, weight, 1e-5), exact)


@both
def test_a_nan_spoils_its_own_row_only(kernels):
    x = draw(0, torch.float32, 3, 50)
    x[1, 7] = torch.nan
    weight = torch.ones(50)
    for out in (kernels.softmax(x), kernels.log_softmax(x), kernels.rmsnorm(x, weight, 1e-5)):
        assert out[1].isnan().all()
        assert out[[0, 2]].isfinite().all()


@both
@quick
@given(
    seed=seeds,
    dtype=dtypes,
    requests=st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9)), min_size=1, max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.integers(1, 3),
    dim=st.integers(1, 33),
    page=st.integers(1, 20),
    tree=st.booleans(),
    window=st.none() | st.integers(1, 12),
    softcap=st.none() | st.just(2.0),
)
def test_attention_equals_decoding_each_path(
    kernels, seed, dtype, requests, kv_heads, group, dim, page, tree, window, softcap
):
    generator = torch.Generator().manual_seed(seed)
    pages = 50 // page + 1
    table = torch.randperm(len(requests) * pages, generator=generator).view(-1, pages)
    k, v = (draw(seed + i, dtype, table.numel(), page, kv_heads, dim) for i in (1, 2))
    q = draw(seed, dtype, sum(new for _, new in requests), kv_heads * group, dim)
    parents = [
        int(torch.randint(-1, node, (), generator=generator)) if tree else node - 1
        for _, new in requests
        for node in range(new)
    ]
    for page_ids, (prefix, new) in zip(table, requests, strict=True):
        unseen = torch.arange(prefix + new, pages * page)
        k[page_ids[unseen // page], unseen % page] = v[page_ids[unseen // page], unseen % page] = (
            torch.nan
        )
    starts = [0, *accumulate(new for _, new in requests)]
    batch = PagedBatch(
        block_table=table.int(),
        query_start=indices(starts),
        kv_len=indices([sum(request) for request in requests]),
        max_query_len=9,
        max_kv_len=49,
        parents=indices(parents) if tree else None,
    )
    out = with_threads(2, lambda: kernels.attention(q, k, v, batch, window=window, softcap=softcap))

    for page_ids, start, (prefix, new) in zip(table, starts, requests, strict=False):
        for node in range(new):
            path = [node]
            while parents[start + path[0]] >= 0:
                path.insert(0, parents[start + path[0]])
            seen = torch.tensor(
                [*range(prefix), *(prefix + step for step in path)][-(window or 99) :]
            )
            keys, values = (x[page_ids[seen // page], seen % page] for x in (k, v))
            query, result = q[start + node][None], out[start + node]
            single = PagedBatch(
                block_table=indices([[0]]),
                query_start=indices([0, 1]),
                kv_len=indices([len(seen)]),
                max_query_len=1,
                max_kv_len=len(seen),
            )
            alone = kernels.attention(query, keys[None], values[None], single, softcap=softcap)
            assert torch.equal(bits(result), bits(alone[0]))
            if kernels is cpu:
                twin = cpu_twins.attention(query[0], keys, values, softcap)
                assert torch.equal(bits(result), bits(twin))
            keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
            scores = (keys * query).sum(-1, keepdim=True) * dim**-0.5
            scores = softcap * (scores / softcap).tanh() if softcap else scores
            assert_close(result, (scores.softmax(0) * values).sum(0))


@both
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"window": 20, "softcap": 5.0}])
def test_attention_in_the_batches_that_engines_make(kernels, poison, options):
    """Two requests share pages, two have no query, one is poisoned, and the bounds are loose."""
    q = draw(0, torch.bfloat16, 9, 4, 32)
    k, v = (draw(seed, torch.bfloat16, 6, 16, 2, 32) for seed in (1, 2))
    q[3:5], k[4], v[4], k[2, 8:], v[2, 8:] = (poison,) * 5
    table = [[-1, -1, -1], [0, 1, 2], [0, 4, -1], [0, 1, 3], [0, 1, 5]]
    starts, lengths = [0, 0, 3, 5, 9, 9], [0, 40, 20, 48, 33]

    def attend(first, end, most_queries, most_keys):
        batch = PagedBatch(
            block_table=indices(table[first:end]),
            query_start=indices(starts[first : end + 1]) - starts[first],
            kv_len=indices(lengths[first:end]),
            max_query_len=most_queries,
            max_kv_len=most_keys,
        )
        return kernels.attention(q[starts[first] : starts[end]], k, v, batch, **options)

    out = attend(0, 5, 2**20, 2**40)
    for request in (1, 3):
        rows = out[starts[request] : starts[request + 1]]
        alone = attend(request, request + 1, len(rows), lengths[request])
        assert rows.isfinite().all() and same(rows, alone)
    assert attend(0, 1, 0, 0).shape == (0, 4, 32)


@both
@pytest.mark.parametrize("width", [8, 64])
def test_many_narrow_rows(kernels, width):
    x, weight = draw(0, torch.bfloat16, 65_536, width), draw(1, torch.bfloat16, width)
    x[1::3, 0], x[2::3, 1] = torch.nan, torch.inf
    for kernel in (
        kernels.softmax,
        kernels.log_softmax,
        lambda x: kernels.rmsnorm(x, weight, 1e-6),
    ):
        out = kernel(x)
        assert out[::3].isfinite().all() and same(out[::771], kernel(x[::771]))


@quick
@given(seeds, st.integers(1, 3), st.integers(1, 7), st.integers(1, 12), st.booleans())
def test_any_dense_mask_can_be_served(seed, size, length, keys, causal):
    q = draw(seed, torch.float32, size, 4, length, 8)
    k, v = (draw(seed + i, torch.float32, size, 2, keys, 8) for i in (1, 2))
    mask = draw(seed + 3, torch.float32, size, 1, 1 if causal else length, keys) > -0.5
    mask = mask.expand(-1, -1, length, -1).tril(keys - length) if causal else mask
    mask[0, 0, -1, -1] = True
    *arguments, rows = paged_from_mask(q, k, v, mask)
    assert rows.tolist() == mask.any(-1).flatten().nonzero()[:, 0].tolist()
    wide = (x.double() for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(*wide, mask, enable_gqa=True)
    assert_close(portable.attention(*arguments), exact.transpose(1, 2).flatten(0, 1)[rows])


@both
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda kernels, x: kernels.matmul(x.double(), x.double()), "expected fp32"),
        (lambda kernels, x: kernels.matmul(x, x.half()), "share a dtype"),
        (lambda kernels, x: kernels.matmul(x, x[:2]), "b.K, N"),
        (lambda kernels, x: kernels.softmax(x[0]), "x.M, W"),
        (lambda kernels, x: kernels.rmsnorm(x, x[0, :2], 1e-5), "weight"),
        (lambda kernels, x: kernels.softmax(x[:1, :1].expand(1, 2**22 + 1)), "overflow"),
    ],
)
def test_what_cannot_be_kept_invariant_is_refused(kernels, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(kernels, torch.ones(4, 4))
