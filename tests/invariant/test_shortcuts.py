"""A shortcut has the bits of the long way, and never skips a user's hook or patch."""

from functools import wraps

import pytest
import torch
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

import samebits
from samebits._core.bits import same_bits
from samebits._invariant import shortcuts
from samebits._invariant.products import convolution
from samebits_kernels.cpu._rotary import rotary
from tiny_models import random_ids, tiny_model

IDS = torch.tensor([random_ids(9, seed) for seed in range(2)])
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def logits(model):
    with samebits.invariant(model), torch.no_grad():
        return model(IDS).logits


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 3])
def test_the_rotary_kernel_rounds_where_torch_does(dtype, rows):
    torch.manual_seed(0)
    x = (torch.randn(3, 5, 4, 38) * 10.0 ** torch.randint(-7, 3, [38])).to(dtype).transpose(1, 2)
    cos, sin = torch.randn(2, rows, 5, 38).to(dtype)
    expected = llama.apply_rotary_pos_emb(x, x, cos, sin)[0]
    assert same_bits(out := rotary(x, cos, sin), expected) and out.stride() == expected.stride()
    rounded_once = llama.apply_rotary_pos_emb(*(t.double() for t in (x, x, cos, sin)))[0]
    assert not same_bits(out, rounded_once.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("biased", [False, True])
def test_the_short_convolution_has_the_bits_of_the_general_one(dtype, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 9, 70).to(dtype).mT, torch.randn(70, 1, 4).to(dtype)
    bias = torch.randn(70).to(dtype) if biased else None
    general = convolution(x[:, :, None], weight[:, :, None], bias, 1, (0, 3), 1, 70)[:, :, 0]
    assert same_bits(convolution(x, weight, bias, 1, 3, 1, 70), general)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("name", ["_mlp", "_rotate"])
def test_a_shortcut_is_taken_and_changes_no_bit(dtype, name, monkeypatch):
    model, results = tiny_model("llama", dtype, mlp_bias=True), []
    stock = getattr(shortcuts, name)
    monkeypatch.setattr(shortcuts, name, lambda *args: results.append(stock(*args)) or results[-1])
    short = logits(model)
    assert results and None not in results
    monkeypatch.setattr(shortcuts, name, lambda *args: None)
    assert same_bits(short, logits(model))


@pytest.mark.parametrize("part", ["gate_proj", "up_proj", "down_proj", "act_fn"])
def test_a_hook_inside_the_mlp_runs(part):
    model = tiny_model("llama")
    before = logits(model)
    getattr(model.model.layers[0].mlp, part).register_forward_hook(lambda _, __, out: out * 2)
    assert not same_bits(before, logits(model))


@pytest.mark.parametrize("kind", [llama.LlamaMLP, llama.LlamaRMSNorm, SiLUActivation])
def test_a_decorated_forward_runs(kind, monkeypatch):
    model, stock = tiny_model("llama"), kind.forward
    before = logits(model)
    monkeypatch.setattr(kind, "forward", wraps(stock)(lambda self, x: stock(self, x) * 2))
    assert not same_bits(before, logits(model))


def test_a_decorated_function_runs(monkeypatch):
    model, stock = tiny_model("llama"), llama.apply_rotary_pos_emb
    before = logits(model)
    swapped = wraps(stock)(lambda q, k, cos, sin: stock(q, k, sin, cos))
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", swapped)
    assert not same_bits(before, logits(model))


def test_a_weight_whose_storage_has_shrunk_is_not_read():
    with samebits.invariant(layer := torch.nn.Linear(64, 64)), torch.no_grad():
        layer.weight.untyped_storage().resize_(64)
        assert shortcuts.shortcut(shortcuts.linear, torch.ones(1, 64), layer) is None


def test_a_patch_from_a_file_named_after_the_model_is_not_taken_for_the_original(monkeypatch):
    model, names = tiny_model("llama"), {}
    before = logits(model)
    exec(compile("def forward(self, x): return x", "patch_llama.py", "exec"), names)
    monkeypatch.setattr(llama.LlamaMLP, "forward", names["forward"])
    assert not same_bits(before, logits(model))
