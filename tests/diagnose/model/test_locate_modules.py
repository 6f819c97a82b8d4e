"""samebits.locate on modules that owe nothing to transformers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import samebits
from plain_models import cached, gpt_fast, litgpt, token_ids

IDS = token_ids(1, 9)


def words(located):
    return " ".join(str(located).split())


def plant(module, change=lambda x: x * 1.01):
    """A fault in calls with a single token."""
    stock = module.forward

    def forward(x, *rest):
        return (change if x[..., 0].numel() == 1 else lambda y: y)(stock(x, *rest))

    module.forward = forward


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (gpt_fast, "layers.1.feed_forward.w2"),
        (litgpt, "transformer.h.1.mlp.proj"),
    ],
)
def test_a_static_cache_against_one_pass(make, name):
    model = make()
    runs = (lambda: model(IDS), lambda module: cached(module, IDS, prefill=4))
    located = samebits.locate(model, *runs)
    assert (located.verdict, located.culprit.layer, located.remaining) == ("differs", 0, None)
    assert [token.id for token in located.tokens] == IDS[0].tolist()
    assert located.families["none"].identical_rows == 9 > located.families["all"].identical_rows
    assert located.error is None
    assert "use samebits.invariant" in words(located)

    with samebits.invariant(model):
        assert samebits.locate(model, *runs).verdict == "same"
        plant(model.get_submodule(name))
        located = samebits.locate(model, *runs)
    assert (located.culprit.module, located.culprit.place) == (name, (0, 4))
    assert (located.culprit.differing, located.culprit.compared) == (5, 9)
    assert [layer.differing for layer in located.layers] == [0, 5, 5]
    assert located.remaining.module == name


def test_the_documented_example():
    page = (Path(__file__).parents[3] / "docs/guides/model.md").read_text()
    names = {"samebits": samebits, "torch": torch, "model": litgpt(), "ids": IDS[:, :4]}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert (names["located"].culprit.layer, names["located"].families["none"].identical_rows) == (
        0,
        4,
    )


def without_cache(model, ids):
    for end in range(1, ids.shape[1] + 1):
        model(ids[:, :end])


OTHERS = token_ids(2, 9, seed=1)
WAYS = {
    "first of a batch": lambda model: model(torch.cat([IDS, OTHERS])),
    "last of a batch": lambda model: model(torch.cat([OTHERS, IDS])),
    "cached in a batch": lambda model: cached(model, torch.cat([OTHERS, IDS]), prefill=3),
    "as many rows as tokens": lambda model: cached(model, torch.cat([OTHERS, IDS]), 3, 3),
    "as many heads as tokens": lambda model: cached(model, IDS, 4, 4),
    "right padding": lambda model: model(nn.functional.pad(IDS, (0, 3))),
    "growing prefixes": lambda model: without_cache(model, IDS),
    "after other texts": lambda model: [model(ids[None]) for ids in (*OTHERS, *IDS)],
    "by keyword": lambda model: model(idx=IDS),
}


@pytest.mark.parametrize("way", WAYS)
def test_tokens_are_paired_however_they_are_fed(way):
    model = gpt_fast()
    runs = (lambda: cached(model, IDS), WAYS[way])
    with samebits.invariant(model):
        located = samebits.locate(model, *runs)
        assert (located.verdict, located.layers[-1].tokens) == ("same", 9)
        plant(model.layers[1].ffn_norm)
        assert samebits.locate(model, *runs).culprit.module == "layers.1.ffn_norm"


def test_code_between_modules_is_blamed_on_their_parent(monkeypatch):
    stock = nn.functional.scaled_dot_product_attention

    def attention(q, k, v, **options):
        return stock(q, k, v, scale=0.2 if q.shape[2] == 1 else None, **options)

    model = gpt_fast()
    with samebits.invariant(model):
        monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", attention)
        located = samebits.locate(model, lambda: model(IDS), lambda: cached(model, IDS, 4))
    assert located.culprit.module == "layers.0.attention"
    assert located.culprit.before == "layers.0.attention.wo"


class Flawed(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (len(x) > 4) * 1e-3


def test_vectors_alone_and_in_a_batch():
    model, x = nn.Sequential(nn.Tanh(), Flawed(24, 16), nn.LayerNorm(16)), torch.randn(6, 24)
    located = samebits.locate(model, lambda: model(x), lambda: [model(row[None]) for row in x])
    assert (located.culprit.module, located.culprit.kind, located.culprit.compared) == (
        "1",
        "Flawed",
        6,
    )
    assert "run_a: linear([6,24], [16,24], [16]) in fp32 run_b: linear([1,24]," in words(located)
    assert "samebits run --op matmul --kernel torch --dtype fp32 --shape k=24,n=16" in words(
        located
    )
    assert "transformers" not in words(located)
    assert f"torch {torch.__version__}" in words(located)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("both", [False, True])
def test_values_that_are_not_finite_never_pass(value, both):
    model = gpt_fast()
    plant(model.layers[1].attention.wo, lambda x: x * value)
    first = (lambda: cached(model, IDS, 4)) if both else (lambda: model(IDS))
    located = samebits.locate(model, first, lambda: cached(model, IDS, 4))
    assert (located.verdict, located.nonfinite.module) == ("nonfinite", "layers.1.attention.wo")
    assert located.nonfinite_runs == ("run_a", "run_b")[not both :]


def test_a_run_that_differs_from_itself_blames_no_op():
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Dropout()), torch.randn(3, 8)
    located = samebits.locate(model, lambda: model(x), lambda: model(x))
    assert (located.culprit.module, located.commands) == ("1", ())
    assert "when it is run again" in words(located)


def test_a_fused_path_that_hooks_turn_off_is_still_seen():
    class Fused(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + (len(x) > 1 and not self[0]._forward_hooks)

    model, x = Fused(nn.ReLU()), torch.randn(3, 8)
    located = samebits.locate(model, lambda: model(x), lambda: model(x[:1]))
    assert (located.verdict, located.culprit.module) == ("differs", "")
    assert "suspect fused or compiled code" in words(located)


def test_a_run_may_train():
    model = gpt_fast().train()
    located = samebits.locate(
        model, lambda: model(IDS).sum().backward(), lambda: cached(model, IDS)
    )
    assert (located.verdict, located.error, located.remaining) == ("differs", None, None)


def test_texts_that_part_are_not_called_the_same():
    model, other = gpt_fast(), torch.cat([IDS[:, :3], OTHERS[:1, 3:]], 1)
    located = samebits.locate(model, lambda: model(IDS), lambda: model(other))
    assert (located.verdict, len(located.tokens)) == ("inconclusive", 3)
    assert "6 of the 9 tokens of run_a" in words(located)


def test_bad_arguments_leave_no_hook_behind():
    model = gpt_fast()
    for runs, error, message in [
        ((lambda: model(IDS), lambda: model(OTHERS)), ValueError, "cannot be aligned"),
        ((lambda: model(IDS), lambda: None), ValueError, "run_b never called"),
        ((model(IDS), lambda: None), ValueError, "run_a must be a function"),
        ((lambda a, b: None, lambda: None), ValueError, "must take the module"),
        ((lambda: model(IDS), lambda: model(IDS + 999)), IndexError, "index"),
    ]:
        with pytest.raises(error, match=message):
            samebits.locate(model, *runs)
    with pytest.raises(ValueError, match=r"torch\.nn\.Module"):
        samebits.locate(model.forward, print, print)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.slow
def test_it_needs_no_transformers():
    script = (
        "import sys; sys.modules['transformers'] = None\n"
        "import samebits; from plain_models import *\n"
        "model, ids = gpt_fast(), token_ids(1, 5)\n"
        "located = samebits.locate(model, lambda: model(ids), lambda: cached(model, ids))\n"
        "assert located.families['none'].identical_rows == 5, located"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2] / "support", check=True
    )
