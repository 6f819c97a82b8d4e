"""Attention is right, and gives the same bits in every phase.

Each cache here holds NaN wherever no query may look, so every test is also one of poisoned slots.
Blocks are 32 or 64 keys long and splits 256, which is why lengths gather round those numbers.
"""

import random
from dataclasses import replace

import pytest
import torch
from paged_requests import Pool, Request, make_pool, pack, reference, span

from samebits_kernels.triton import _attention, attention
from samebits_kernels.triton._configs import default_attention_config
from triton_testing import (
    NEEDS_COMPILING,
    RUNS_KERNELS,
    assert_accurate,
    assert_same_bits,
    differing,
    gpu_only,
    other_layouts,
    this_gpu,
)

pytestmark = [RUNS_KERNELS, NEEDS_COMPILING, pytest.mark.filterwarnings("error:a load outside")]
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Each dtype is compiled anew, so emulation leaves most of fp16, which shares bf16's code, to a GPU.
every_dtype = pytest.mark.parametrize(
    "dtype", [FP32, pytest.param(FP16, marks=gpu_only), BF16], ids=["fp32", "fp16", "bf16"]
)
both_ways = pytest.mark.parametrize("split_kv", [False, True], ids=["folded", "split_kv"])


def small_pool(tokens, dtype):
    """One shape for most tests, since a GPU compiles again for each."""
    return make_pool(tokens, heads=3, kv_heads=1, head_dim=32, dtype=dtype, cancelling=True)


def random_tree(nodes, seed=0):
    """Has several roots, and branches that are deep as well as far from their cache entries."""
    rng = random.Random(seed)
    return [-1 if i % 29 in (0, 1) else rng.randrange(max(i - 6, 0), i) for i in range(nodes)]


def run(pool, requests, *, split_kv=None, window=None, softcap=None, config=None, **packing):
    """Calls the public function, or with `split_kv` forces one of the two ways to merge splits."""
    q, k, v, batch = pack(pool, requests, window=window, **packing)
    if split_kv is None:
        result = attention(q, k, v, batch, window=window, softcap=softcap)
    else:
        sizes = _attention.sizes_of(q, k, batch)
        config = config or _attention.default_config(sizes, capped=softcap is not None)
        result = _attention.attend(q, k, v, batch, config, split_kv, window=window, softcap=softcap)
    assert result.isfinite().all()  # or two NaNs could pass for the same bits
    return result


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_dim", "options"),
    [
        (BF16, 3, 1, 32, {"scale": -0.3}),
        (BF16, 3, 1, 32, {"scale": 0.0, "window": 40.0}),
        (FP32, 2, 2, 16, {"softcap": 50.0, "scale": 0.7}),
        (FP32, 2, 2, 16, {"softcap": 1.5, "window": 40}),
        (FP32, 2, 2, 16, {"softcap": torch.finfo(FP32).max}),
        (FP16, 14, 2, 80, {"window": 1000}),
        pytest.param(BF16, 8, 2, 128, {"scale": 0.05, "window": 70}, marks=gpu_only),
        (BF16, 2, 1, 256, {"softcap": 2.0}),
        (FP16, 18, 1, 10, {}),
    ],
    ids=str,
)
def test_a_ragged_batch_matches_fp64(dtype, heads, kv_heads, head_dim, options):
    pool = make_pool(270, heads, kv_heads, head_dim, dtype, cancelling=False)
    tree = span(258, 5, [-1, -1, 0, 2, 1])
    requests = [span(9, 9), span(270, 1), span(5, 0), tree, span(1, 1)]
    result = attention(*pack(pool, requests, window=options.get("window")), **options)
    plain, exact = (reference(pool, requests, d, **options) for d in (dtype, torch.float64))
    assert_accurate(result, plain, exact)


@every_dtype
def test_a_long_prefill_matches_fp64(dtype):
    pool = make_pool(530, 3, 1, 32, dtype, cancelling=False)
    requests = [span(530, 30), span(130, 130)]
    plain, exact = (reference(pool, requests, d) for d in (dtype, torch.float64))
    assert_accurate(run(pool, requests), plain, exact)


@every_dtype
@pytest.mark.parametrize("window", [None, 70])
def test_decode_chunks_and_chains_match_one_prefill(dtype, window):
    pool = small_pool(262, dtype)
    prefill = run(pool, [span(262, 262)], window=window)
    decoded = [0, 31, 63, 64, 69, 70, 255, 256, 261]
    decodes = [span(position + 1, 1) for position in decoded]
    for split_kv in (False, True):
        assert_same_bits(run(pool, decodes, split_kv=split_kv, window=window), prefill[decoded])
        chunks = run(pool, [span(75, 25), span(259, 5)], split_kv=split_kv, window=window)
        assert_same_bits(chunks, torch.cat([prefill[50:75], prefill[254:259]]))


def test_huge_scores_pick_their_largest():
    """An exponent that kept the scale's rounding error would overflow here."""
    pool = make_pool(70, 3, 1, 32, BF16, cancelling=False)
    pool, requests = Pool(pool.q * 2**20, pool.k * 2**20, pool.v), [span(70, 9)]
    assert_same_bits(run(pool, requests), reference(pool, requests, torch.float64).to(BF16))


def test_fetching_keys_by_descriptor_changes_nothing():
    if this_gpu().capability < 90:
        pytest.skip("descriptors need sm_90")
    pool, requests = small_pool(400, BF16), [span(400, 30), span(9, 9), span(256, 1)]
    config = replace(default_attention_config(32, BF16, this_gpu(), rows=128), tma=True)
    for window, page_size in ((None, 64), (200, 128), (20, 64), (None, 48)):
        options = {"split_kv": False, "window": window}
        fetched = run(pool, requests, config=config, page_size=page_size, **options)
        assert_same_bits(fetched, run(pool, requests, **options))


def test_a_tall_tile_changes_nothing():
    pool, requests = small_pool(300, torch.bfloat16), [span(300, 50), span(9, 1)]
    tall = default_attention_config(32, torch.bfloat16, this_gpu(), rows=128)
    assert_same_bits(run(pool, requests, split_kv=False, config=tall), run(pool, requests))


def test_these_inputs_expose_a_prefill_without_splits():
    pool = small_pool(262, BF16)
    unsplit = replace(default_attention_config(32, BF16, this_gpu()), split=1024)
    flawed = run(pool, [span(262, 6)], split_kv=False, config=unsplit)
    assert differing(flawed, run(pool, span(262, 6).as_decodes())).any()


@pytest.mark.parametrize(
    ("dtype", "prefix", "nodes", "window"),
    [
        (BF16, 0, 12, None),
        (BF16, 253, 12, 5),
        (BF16, 60, 64, None),
        (BF16, 256, 12, 70),
        (BF16, 510, 12, None),
        (BF16, 255, 12, None),
        (BF16, 64, 12, 2),
        pytest.param(FP16, 255, 12, None, marks=gpu_only),
        pytest.param(FP32, 253, 12, 5, marks=gpu_only),
    ],
    ids=str,
)
def test_a_tree_matches_decoding_each_path(dtype, prefix, nodes, window):
    pool = small_pool(prefix + nodes, dtype)
    tree = span(prefix + nodes, nodes, random_tree(nodes))
    decoded = run(pool, tree.as_decodes(), split_kv=False, window=window)
    for split_kv in (False, True):
        assert_same_bits(run(pool, [tree], split_kv=split_kv, window=window), decoded)


@pytest.mark.parametrize(
    ("dtype", "prefix", "nodes"),
    [pytest.param(FP32, 253, 12, marks=gpu_only), (BF16, 255, 12)],
    ids=str,
)
def test_these_inputs_expose_a_tree_that_is_only_masked(dtype, prefix, nodes):
    """Leaves each path where it lies in the cache, hiding other nodes behind a huge low score."""
    pool = small_pool(prefix + nodes, dtype)
    pool.q[:, :, 0] = 1
    hidden_key = torch.zeros_like(pool.k[:1])
    hidden_key[:, :, 0] = -30000
    pool = Pool(pool.q, torch.cat([pool.k, hidden_key]), torch.cat([pool.v, pool.v[:1]]))
    tree = span(prefix + nodes, nodes, random_tree(nodes))
    masked = [
        Request([i if i in seen else prefix + nodes for i in range(seen[-1] + 1)], 1)
        for seen in tree.visible_entries()
    ]
    flawed, gathered = run(pool, masked, split_kv=False), run(pool, [tree])
    assert differing(flawed, gathered).any()
    torch.testing.assert_close(flawed, gathered, rtol=0.02, atol=0.02)


@both_ways
def test_neighbours_and_position_change_nothing(split_kv):
    pool = small_pool(300, BF16)
    tree, chain, decode = span(70, 7, random_tree(7)), span(260, 23), span(300, 1)
    alone = {id(request): run(pool, [request]) for request in (tree, chain, decode)}
    for requests in ([decode, tree, chain], [chain, decode, tree]):
        expected = torch.cat([alone[id(request)] for request in requests])
        assert_same_bits(run(pool, requests, split_kv=split_kv), expected)


@both_ways
@pytest.mark.parametrize("window", [None, 100])
def test_what_an_engine_adds_to_a_batch_changes_nothing(split_kv, window):
    """It shares pages, holds requests with no query, and has NaN and infinite neighbours."""
    pool, options = small_pool(300, BF16), {"window": window}
    first, second = span(300, 2), Request([*range(256), *range(280, 290)], 3)
    expected = run(pool, [first, second], split_kv=split_kv, **options)
    idle, spoilt = Request([], 0), span(20, 4)
    q, k, v, batch = pack(pool, [idle, first, spoilt, span(40, 0), spoilt, second, idle])
    table = batch.block_table
    table[5, :16] = table[1, :16]
    for value, request, queries in ((torch.nan, 2, slice(2, 6)), (torch.inf, 4, slice(6, 10))):
        q[queries] = k[table[request, :2]] = v[table[request, :2]] = value
    loose = replace(batch, block_table=table.repeat(1, 3), max_kv_len=2**20)
    config = _attention.default_config(_attention.sizes_of(q, k, loose))
    out = _attention.attend(q, k, v, loose, config, split_kv, **options)
    assert_same_bits(torch.cat([out[:2], out[10:]]), expected)
    assert not out[2:10].isfinite().any()


def test_requests_are_found_past_the_first_block_of_the_search():
    pool = small_pool(8, BF16)
    requests = [span(3, 0)] * 127 + [span(5, 2), span(8, 3, [-1, -1, 0]), span(2, 1)]
    assert_same_bits(run(pool, requests, split_kv=False), run(pool, requests[127:]))


@both_ways
def test_pages_and_stale_slots_change_nothing(split_kv):
    pool = small_pool(262, BF16)
    requests = [span(262, 2), span(70, 4, [-1, 0, 0, 1])]
    expected = run(pool, requests, window=100, filler=0.0)
    for page_size in (1, 7, 48, 512):
        paging = {"page_size": page_size, "seed": page_size, "filler": 60000.0}
        assert_same_bits(run(pool, requests, split_kv=split_kv, window=100, **paging), expected)


def test_loose_upper_bounds_change_nothing():
    pool = small_pool(262, BF16)
    q, k, v, batch = pack(pool, [span(262, 2), span(70, 4, [-1, 0, 0, 1])])
    wide_table = batch.block_table.repeat(1, 3)
    loose = replace(batch, block_table=wide_table, max_query_len=2**40, max_kv_len=2**40)
    assert_same_bits(attention(q, k, v, loose, window=2**40), attention(q, k, v, batch))


def test_a_soft_cap_is_the_same_in_every_phase():
    pool = small_pool(260, BF16)
    chain = span(260, 6)
    decoded = run(pool, chain.as_decodes(), split_kv=True, softcap=0.5)
    assert_same_bits(run(pool, [chain], split_kv=False, softcap=0.5), decoded)


def test_layout_changes_nothing_and_inputs_are_kept():
    q, k, v, batch = pack(small_pool(70, BF16), [span(70, 3), span(9, 1)])
    originals = [x.clone() for x in (q, k, v)]
    expected = attention(q, k, v, batch)
    for q_view, k_view, v_view in zip(*map(other_layouts, (q, k, v)), strict=True):
        assert_same_bits(attention(q_view, k_view, v_view, batch), expected)
        assert_same_bits(attention(q, k, v_view, batch), expected)
    for table, kv_len in zip(*map(other_layouts, (batch.block_table, batch.kv_len)), strict=True):
        moved = replace(batch, block_table=table, kv_len=kv_len)
        assert_same_bits(attention(q, k, v, moved), expected)
    for tensor, original in zip((q, k, v), originals, strict=True):
        assert_same_bits(tensor, original)


def test_a_cycle_among_the_parents_is_cut():
    pool = small_pool(20, BF16)
    cyclic, cut = (pack(pool, [span(20, 3, [-1, -1, 1])]) for _ in range(2))
    cyclic[3].parents[1] = 2
    assert_same_bits(attention(*cyclic), attention(*cut))


def test_no_queries_give_no_rows():
    assert run(small_pool(4, BF16), [span(4, 0)]).shape == (0, 3, 32)


def test_what_the_kernel_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="head_dim"):
        run(make_pool(2, 1, 1, 512, torch.float16, cancelling=False), [span(2, 1)])
    q, k, v, batch = pack(small_pool(4, BF16), [span(4, 1)])
    with pytest.raises(ValueError, match="maxima"):
        attention(q, k, v, replace(batch, max_kv_len=0))
    many = 2**14 + 1
    tree = replace(batch, parents=batch.kv_len.expand(many), max_query_len=many)
    with pytest.raises(ValueError, match="long prefills"):
        attention(q.expand(many, -1, -1), k, v, tree)
