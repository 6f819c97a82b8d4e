"""Clean kernels, and twins with one flaw each.

Most flaws change nothing but the order of one fp32 sum, which the last rounding to bf16 nearly
always hides. The clean kernels share no code with the project's own.
"""

import itertools
import os

import torch
from torch.nn.functional import pad

import samebits

PARENT = os.environ.setdefault("SPECIMENS_PARENT", str(os.getpid())) == str(os.getpid())


def total(x, other_order=False):
    """Pairwise over the last axis. In the usual order, trailing zeros change nothing."""
    x = pad(x, (0, 2 ** (x.shape[-1] - 1).bit_length() - x.shape[-1]))
    while (half := x.shape[-1] // 2) > 0:
        x = x[..., :half] + x[..., half:] if other_order else x[..., ::2] + x[..., 1::2]
    return x + 0.0


def matmul(a, b, other_order=False):
    return total(a.float()[:, None] * b.float().T, other_order)[..., 0].to(a.dtype)


def softmax(x, other_order=False):
    terms = (x.float() - x.float().amax(-1, keepdim=True)).contiguous().exp()
    return (terms / total(terms, other_order)).to(x.dtype)


def log_softmax(x, other_order=False):
    shifted = (x.float() - x.float().amax(-1, keepdim=True)).contiguous()
    return (shifted - total(shifted.exp(), other_order).log()).to(x.dtype)


def rmsnorm(x, weight, eps, other_order=False):
    mean = total(x.float() * x.float(), other_order) / x.shape[1]
    return (x.float() / (mean + eps).sqrt() * weight.float()).to(x.dtype)


def attention(q, k, v, mask, other_order=False, *, where="values", flaw=None):
    """`where` names the sum that takes the other order: scores, weights or values."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat_interleave(group, 1)[:, :, None] for x in (k, v))
    products = q.float()[:, :, :, None] * k
    scores = total(products, other_order and where == "scores")[..., 0] * q.shape[-1] ** -0.5
    masked = scores - 1e4 * ~mask if flaw == "finite mask" else scores.where(mask, -torch.inf)
    top = masked.amax(-1, keepdim=True)
    if flaw == "max before mask":
        top = torch.minimum(scores.amax(-1, keepdim=True), top + 3)
    weights = (masked - top).contiguous().exp()
    terms = weights[..., None] * v
    if flaw not in ("unmasked values", "finite mask"):
        terms = terms.where(mask[..., None], 0.0)
    if flaw != "physical order":
        order = (~mask).byte().argsort(dim=-1, stable=True).expand_as(weights)
        weights, terms = (
            weights.gather(-1, order),
            terms.gather(3, order[..., None].expand_as(terms)),
        )
    mixed = total(terms.mT, other_order and where == "values")[..., 0]
    return (mixed / total(weights, other_order and where == "weights")).to(q.dtype)


CLEAN = {f.__name__: f for f in (matmul, softmax, log_softmax, rmsnorm, attention)}


def reordered_when(op, condition, **options):
    return lambda *args: CLEAN[op](*args, bool(condition(*args)), **options)


def reordered_last_row(op):
    """As a kernel whose tail of a tile takes another path."""
    return lambda *args: torch.cat([CLEAN[op](*args)[:-1], CLEAN[op](*args, True)[-1:]])


def every_seventh_call():
    calls = itertools.count(1)
    return lambda *_: next(calls) % 7 == 0


def from_size(rows):
    return lambda x, *_: len(x) >= rows


def with_flaw(flaw):
    return lambda *args: attention(*args, flaw=flaw)


def _in_another_process(*_):
    return not PARENT


matmul_by_process = reordered_when("matmul", _in_another_process)
softmax_by_process = reordered_when("softmax", _in_another_process)
log_softmax_by_process = reordered_when("log_softmax", _in_another_process)
rmsnorm_by_process = reordered_when("rmsnorm", _in_another_process)
attention_by_process = reordered_when("attention", _in_another_process)


@samebits.declare(serving=True)
def paged_attention(q, k, v, batch, *, scale, window, softcap, by_page=False, attend=attention):
    """`by_page` reads pages in the order of memory."""
    if window or softcap:
        raise NotImplementedError("neither windows nor soft caps")
    results = []
    starts = batch.query_start.tolist()
    for request, keys in enumerate(batch.kv_len.tolist()):
        rows = slice(starts[request], starts[request + 1])
        queries, entries = len(q[rows]), torch.arange(keys)
        if not queries:
            continue
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        if batch.parents is not None:
            tree = torch.eye(queries, dtype=torch.bool)
            for node, parent in enumerate(batch.parents[rows].tolist()):
                tree[node] |= tree[parent] & (parent >= 0)
            mask[:, keys - queries :] = tree
        pages = batch.block_table[request, entries // k.shape[1]].long()
        if by_page:
            entries = pages.argsort(stable=True)
        slots = pages[entries], entries % k.shape[1]
        dense = (x.transpose(0, 1)[None] for x in (q[rows], k[slots], v[slots]))
        results.append(attend(*dense, mask[None, None, :, entries])[0].transpose(0, 1))
    return torch.cat(results)


@samebits.declare(serving=True)
def paged_attention_in_memory_order(*args, **options):
    return paged_attention(*args, **options, by_page=True)
