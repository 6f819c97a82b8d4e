"""Flaws of kinds that engines ship. Each is a clean kernel that switches its order somewhere."""

from functools import partial

import torch
from torch.nn.functional import pad

import samebits
import specimens
from samebits_kernels import cpu

FP8 = torch.float8_e4m3fn


def matmul(a, b, other_order=False):
    return cpu.matmul(a.flip(1), b.flip(0)) if other_order else cpu.matmul(a, b)


def _online(scores, v, tile, p_dtype, other_sum, slack):
    """The running max, the sum and the weighted sum. Only the fold over tiles rounds."""
    spare = -scores.shape[-1] % tile
    scores = pad(scores, (0, spare), value=-torch.inf).unflatten(-1, (-1, tile))
    v = pad(v, (0, 0, 0, spare)).unflatten(2, (-1, tile)).double()
    tops = scores.amax(-1).clamp_min(-1e30).cummax(-1).values
    if slack:  # as a kernel that rescales only when the max has grown by this much
        for i in range(1, tops.shape[-1]):
            tops[..., i] = tops[..., i].where(
                tops[..., i] > tops[..., i - 1] + slack, tops[..., i - 1]
            )
    p = (scores - tops[..., None]).exp_()
    sums = specimens.total(p, other_sum)[..., 0]
    mixed = torch.einsum("bhlts,bhtsd->bhltd", p.to(p_dtype).double(), v).float()
    parts = torch.cat([sums[..., None], mixed], -1).unbind(3)
    state = parts[0]
    for part, scale in zip(parts[1:], tops.diff().neg().exp().unbind(-1), strict=True):
        state = state * scale[..., None] + part
    return tops[..., -1:], state


def flash(q, k, v, mask, tile=64, *, split=None, p_dtype=torch.float32, other_sum=False, slack=0):
    """Online softmax over tiles. With `split`, the keys from there on are folded by themselves."""
    if not split:  # keys that no query sees would only add zeros at the end
        keys = 1 + int(mask.flatten(0, 2).any(0).nonzero().max())
        k, v, mask = k[:, :, :keys], v[:, :, :keys], mask[..., :keys]
    if q.shape[2] > 256:
        blocks = zip(q.split(256, 2), mask.split(256, 2), strict=True)
        options = {"split": split, "p_dtype": p_dtype, "other_sum": other_sum, "slack": slack}
        return torch.cat([flash(part, k, v, seen, tile, **options) for part, seen in blocks], 2)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q.double() @ k.double().mT).float() * q.shape[-1] ** -0.5
    scores.masked_fill_(~mask, -torch.inf)
    fold = partial(_online, tile=tile, p_dtype=p_dtype, other_sum=other_sum, slack=slack)
    top, state = fold(scores[..., :split], v[:, :, :split])
    if split:
        later, rest = fold(scores[..., split:], v[:, :, split:])
        both = top.maximum(later)
        state = state * (top - both).exp() + rest * (later - both).exp()
    return (state[..., 1:] / state[..., :1]).to(q.dtype)


def split_kv(q, k, v, mask, other_order=False):
    return (
        flash(q, k, v, mask, split=k.shape[2] // 128 * 64 or None)
        if other_order
        else flash(q, k, v, mask)
    )


CLEAN = specimens.CLEAN | {"matmul": matmul, "attention": split_kv}


def switching(op, condition):
    return lambda *args: CLEAN[op](*args, bool(condition(*args)))


def in_band(op, low, high):
    return switching(op, lambda x, *_: low <= len(x) <= high)


def retiled(condition):
    return lambda *args: flash(*args, 32 if condition(*args) else 64)


def only_decode(**options):
    return lambda q, *rest, **both: flash(q, *rest, **both | (options if q.shape[2] == 1 else {}))


def retiled_at_page_size(size):
    @samebits.declare(serving=True)
    def attend(q, k, *rest, **options):
        tile = 32 if k.shape[1] == size else 64
        return specimens.paged_attention(q, k, *rest, **options, attend=partial(flash, tile=tile))

    return attend


def fp8_cache(decode_tile):
    """The cache and P are in fp8, so that the running max decides how P rounds."""

    @samebits.declare(precision="fp8")
    def attend(q, k, v, mask):
        tile = decode_tile if q.shape[2] == 1 else 192
        return flash(q, k.to(FP8).to(q.dtype), v.to(FP8).to(q.dtype), mask, tile, p_dtype=FP8)

    return attend


def autotuned(op, choose):
    """Keeps, for each width, the choice that its first call made."""
    choices = {}
    return lambda x, *rest: CLEAN[op](x, *rest, choices.setdefault(x.shape[-1], choose(x)))


class GrowingWorkspace:
    """Splits K once a large call has left it room to."""

    def __init__(self, enough):
        self.rows, self.enough = 0, enough

    def __call__(self, a, b):
        self.rows = max(self.rows, len(a))
        return matmul(a, b, self.rows >= self.enough)


class _Tuner:
    choice = None  # on the class, where only a fresh process starts anew


def matmul_tuned_once(a, b):
    if _Tuner.choice is None:
        _Tuner.choice = len(a) > 256
    return matmul(a, b, _Tuner.choice)
