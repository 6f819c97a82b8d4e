"""Flaws that show only on the inputs that engines give. Each changes the order of one sum."""

import torch

import engine_flaws
import samebits
import specimens
from samebits_kernels import cpu


def paged_when(condition):
    """The other order is that of the head's channels, which are reversed in q and k."""

    @samebits.declare(serving=True)
    def attend(q, k, v, batch, **options):
        if condition(batch, options):
            q, k = q.flip(-1), k.flip(-1)
        return cpu.attention(q, k, v, batch, **options)

    return attend


def _shares_pages(batch, _):
    return len(batch.kv_len) > 1 and len(batch.block_table[:, 0].unique()) == 1


def _shares_its_fourth_page(batch, _):
    requests, pages = batch.block_table.shape
    full = requests > 1 and pages == 5 and batch.kv_len.min() > 64
    return full and len(batch.block_table[:, 3].unique()) == 1


def _decodes_with(option):
    return lambda batch, options: options[option] is not None and batch.max_query_len == 1


clean = paged_when(lambda *_: False)
cascade = paged_when(_shares_pages)
cascade_from_8 = paged_when(lambda b, _: _shares_pages(b, _) and len(b.kv_len) >= 8)
idle_request = paged_when(lambda b, _: (b.query_start.diff() == 0).any())
idle_first = paged_when(lambda b, _: b.query_start[1] == 0)
whole_prompt_shared = paged_when(_shares_its_fourth_page)
aligned_window = paged_when(lambda b, how: how["window"] == 32 and len(b.kv_len) > 1)
empty_request = paged_when(lambda b, _: (b.kv_len == 0).any())
loose_bound = paged_when(lambda b, _: b.max_kv_len > b.kv_len.max())
very_loose_bound = paged_when(lambda b, _: b.max_kv_len > b.kv_len.max() + 4096)
beside_a_tree = paged_when(lambda b, _: b.parents is not None)
tuned_requests = paged_when(lambda b, _: len(b.kv_len) == 104)
tuned_tokens = paged_when(lambda b, _: b.max_query_len == 40)
windowed_decode = paged_when(_decodes_with("window"))
capped_decode = paged_when(_decodes_with("softcap"))


@samebits.declare(serving=True)
def ignores_softcap(*args, softcap, **options):
    return cpu.attention(*args, **options)


def _when(op, condition):
    """It is defined here, so that a replay can import it by its name in this module."""
    return lambda *args: engine_flaws.CLEAN[op](*args, bool(condition(*args)))


def _dense_when(condition):
    return lambda *args: specimens.attention(*args, bool(condition(*args)))


dense_idle = _dense_when(lambda q, k, v, mask: (~mask.flatten(1).any(1)).any())
dense_left_padded = _dense_when(lambda q, k, v, mask: mask[:, 0, -1, 0].unique().numel() > 1)
dense_nan = _dense_when(lambda q, k, *_: k.isnan().any())
dense_window = _dense_when(lambda q, k, v, mask: q.shape[2] == 1 and not mask[0, 0, 0, 0])

matmul_nan = _when("matmul", lambda a, _: a.isnan().any())
matmul_tuned = _when("matmul", lambda a, _: len(a) == 328)
rmsnorm_inf = _when("rmsnorm", lambda x, *_: x.isposinf().any())
rmsnorm_tuned = _when("rmsnorm", lambda x, *_: len(x) == 96)
rmsnorm_many = _when("rmsnorm", lambda x, *_: len(x) > 65535)
softmax_masked = _when("softmax", lambda x: x.isneginf().all(1).any())


def softmax_over_allowed(x):
    """Columns that every row masks are dropped, so a row's order follows the others' masks."""
    allowed = ~x.isneginf().all(0)
    out = torch.zeros_like(x)
    out[:, allowed] = specimens.softmax(x[:, allowed])
    return out
