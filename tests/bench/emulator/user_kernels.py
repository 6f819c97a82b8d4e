"""Small Triton kernels of the kind that users write, for the tests of emulation."""

import torch
import triton
import triton.language as tl


@triton.jit
def _dot(a_ptr, b_ptr, c_ptr, M: tl.constexpr, K: tl.constexpr, HOW: tl.constexpr):
    rows, ks = tl.arange(0, M), tl.arange(0, K)
    a = tl.load(a_ptr + (tl.program_id(0) * M + rows[:, None]) * K + ks[None, :])
    b = tl.load(b_ptr + (tl.program_id(0) * M + rows[None, :]) * K + ks[:, None])
    c_ptrs = c_ptr + (tl.program_id(0) * M + rows[:, None]) * M + rows[None, :]
    c = tl.load(c_ptrs)
    if HOW == "+=":
        c += tl.dot(a, b)
    elif HOW == "flushed":
        c = tl.dot(a, b, c, max_num_imprecise_acc=32)
    elif HOW == "plain":
        c = tl.dot(a, b, c, out_dtype=c.dtype)
    else:
        c = tl.dot(a, b, c, input_precision=HOW)
    tl.store(c_ptrs, c)


def row_dots(a, b, c, how="plain", tile=64):
    """c + sum(a * b) for each row of a and b, from the diagonals of `tl.dot`s."""
    rows, device = len(a), a.device
    spare = -rows % tile
    a, b = (torch.cat([x.float(), x.new_zeros(spare, x.shape[1]).float()]).to(x) for x in (a, b))
    tiles = torch.cat([c, c.new_zeros(spare)]).view(-1, tile).diag_embed().to(device)
    _dot[(len(tiles),)](a, b, tiles, tile, a.shape[1], how)
    return tiles.diagonal(dim1=1, dim2=2).flatten()[:rows]


@triton.jit
def _matmul(a_ptr, b_ptr, out_ptr, M, N, K, SPLITS: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    ks = tl.arange(0, 128)
    total = tl.zeros((64, 64), tl.float32)
    for split in range(SPLITS):
        acc = tl.zeros((64, 64), tl.float32)
        for first in range(split * K // SPLITS, (split + 1) * K // SPLITS, 128):
            a = tl.load(a_ptr + rows * K + first + ks[None, :], rows < M, other=0.0)
            b = tl.load(b_ptr + columns * K + first + ks[:, None], columns < N, other=0.0)
            acc = tl.dot(a, b, acc)
        total += acc
    tl.store(out_ptr + rows * N + columns, total, (rows < M) & (columns < N))


_CONFIGS = [triton.Config({"SPLITS": splits}) for splits in (1, 2)]
_autotuned = triton.autotune(_CONFIGS, key=["M"])(_matmul)


def _launch(kernel, a, b, **options):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    grid = triton.cdiv(m, 64), triton.cdiv(n, 64)
    kernel[grid](a.contiguous(), b.T.contiguous(), out, m, n, k, **options)
    return out


def matmul(a, b):
    return _launch(_matmul, a, b, SPLITS=1)


def split_k_matmul(a, b):
    return _launch(_matmul, a, b, SPLITS=2 if len(a) < 16 else 1)


def autotuned_matmul(a, b):
    return _launch(_autotuned, a, b)


def inquisitive_matmul(a, b):
    """Its launcher asks about the GPU in each of the usual ways."""
    target = triton.runtime.driver.active.get_current_target()
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert divmod(target.arch, 10) == torch.cuda.get_device_capability()
    with torch.cuda.device(a.device):
        return _launch(_matmul, a, b, SPLITS=1 + (card.multi_processor_count > 120))


@triton.jit
def _attention(q_ptr, k_ptr, v_ptr, mask_ptr, out_ptr, L, S, D: tl.constexpr, SCAN: tl.constexpr):
    head, dims = tl.program_id(0), tl.arange(0, D)[None, :]
    rows = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    q = tl.load(q_ptr + (head * L + rows) * D + dims, rows < L, other=0.0)
    m_i, l_i = tl.full((64,), -1e30, tl.float32), tl.zeros((64,), tl.float32)
    acc = tl.zeros((64, D), tl.float32)
    for first in range(0, S, 64):
        keys = first + tl.arange(0, 64)
        offsets = (head * S + keys[:, None]) * D + dims
        k = tl.load(k_ptr + offsets, keys[:, None] < S, other=0.0)
        v = tl.load(v_ptr + offsets, keys[:, None] < S, other=0.0)
        inside = (rows < L) & (keys[None, :] < S)
        seen = tl.load(mask_ptr + (head * L + rows) * S + keys[None, :], inside, other=0) != 0
        scores = tl.where(seen, tl.dot(q, k.T) * D**-0.5, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, 1))
        p, decay = tl.exp(scores - m_new[:, None]), tl.exp(m_i - m_new)
        total = tl.max(tl.cumsum(p, 1), 1) if SCAN else tl.sum(p, 1)
        m_i, l_i = m_new, l_i * decay + total
        acc = tl.dot(p.to(v.dtype), v, acc * decay[:, None])
    tl.store(out_ptr + (head * L + rows) * D + dims, acc / l_i[:, None], rows < L)


def attention(q, k, v, mask, decode_sums_by_scan=False):
    """For as many KV heads as heads. It rounds P to 16 bits, as FlashAttention does."""
    (size, heads, length, dim), keys = q.shape, k.shape[2]
    operands = q, k, v, mask.expand(size, heads, length, keys).to(torch.int8)
    out, scan = q.new_empty(q.shape), decode_sums_by_scan and length == 1
    grid = size * heads, triton.cdiv(length, 64)
    _attention[grid](*(x.contiguous() for x in operands), out, length, keys, dim, scan)
    return out


@triton.jit
def _elementwise(x_ptr, y_ptr, out_ptr, N: tl.constexpr, WHAT: tl.constexpr):
    i = tl.program_id(0) * N + tl.arange(0, N)
    x, y = tl.load(x_ptr + i), tl.load(y_ptr + i)
    tl.store(out_ptr + i, tl.fma(x, y, -(x * y)) if WHAT == "fma" else x)


def elementwise(what, x, y=None, dtype=None):
    out = torch.zeros_like(x, dtype=dtype)
    block = min(len(x), 256)
    _elementwise[(len(x) // block,)](x, x if y is None else y, out, block, what)
    return out


@triton.jit
def _norm(x_ptr, weight_ptr, out_ptr, M, eps, N: tl.constexpr, ROWS: tl.constexpr):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, N)[None, :]
    x = tl.load(x_ptr + rows * N + columns, rows < M, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / N + eps) * tl.load(weight_ptr + columns)
    tl.store(out_ptr + rows * N + columns, y, rows < M)


def norm(x, weight, eps, rows=1):
    out, (m, n) = x.new_empty(x.shape), x.shape
    _norm[(triton.cdiv(m, rows),)](x.contiguous(), weight.contiguous(), out, m, eps, n, rows)
    return out


def norm_by_occupancy(x, weight, eps):
    """Takes four rows to a program once each processor would get more than two programs."""
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    return norm(x, weight, eps, 1 if len(x) <= 2 * processors else 4)


@triton.jit
def _timer(out_ptr):
    tl.store(out_ptr, tl.extra.cuda.globaltimer())


def timed_norm(x, weight, eps):
    """Needs what is not emulated, but only from three rows on."""
    if len(x) > 2:
        _timer[(1,)](x.new_empty(1, dtype=torch.int64))
    return norm(x, weight, eps)


@triton.jit
def _add_products(a_ptr, b_ptr, out_ptr, M, K: tl.constexpr, N: tl.constexpr):
    rows, columns = tl.program_id(0) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, N)[None, :]
    ks = tl.program_id(1) * 32 + tl.arange(0, 32)
    a = tl.load(a_ptr + rows * K + ks[None, :], rows < M, 0.0)
    product = tl.dot(a, tl.load(b_ptr + ks[:, None] * N + columns))
    tl.atomic_add(out_ptr + rows * N + columns, product, rows < M)


def atomic_matmul(a, b):
    out = a.new_zeros(len(a), b.shape[1], dtype=torch.float32)
    grid = triton.cdiv(len(a), 16), len(b) // 32
    _add_products[grid](a.contiguous(), b.contiguous(), out, len(a), *b.shape)
    return out.to(a.dtype)
