"""`invariant` inside other people's code: TRL, PEFT, sentence-transformers and torchao."""

import copy
import os
import runpy
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import samebits
from samebits._core.bits import same_bits
from tiny_models import VOCABULARY, differing_checks, random_ids, tiny_model

pytestmark = pytest.mark.slow


def package(name):
    if find_spec(name.partition(".")[0]) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"`make test-users` installs {name}")
    return import_module(name)


@pytest.fixture(scope="module")
def grpo(tmp_path_factory):
    """The example's `train`, on a tiny model."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    package("trl")
    folder = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    tokenizer.save_pretrained(folder)
    tiny_model("llama", hidden_size=128, eos_token_id=1).save_pretrained(folder)
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/trl_grpo.py"))["train"]
    return lambda **options: train(str(folder), **options)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_trls_trainer_has_the_samplers_hidden_states(grpo, lora):
    comparison, kl = grpo(lora=lora)
    assert len(comparison.same_states) > 50 and all(comparison.same_states) and kl == 0
    assert max(abs(ratio - 1) for ratio in comparison.ratios) < 1e-5
    assert set(grpo(lora=lora, exact_head=True)[0].ratios) == {1}


def test_trls_trainer_alone_does_not(grpo):
    comparison, _ = grpo(stock=True, exact_head=True)
    assert not all(comparison.same_states) and set(comparison.ratios) != {1}


def test_an_adapter_may_be_added_inside_the_block():
    peft = package("peft")
    model, ids = tiny_model("llama"), torch.tensor([random_ids(9)])
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=True)
    with samebits.invariant(model):
        before = model(ids).logits
        adapted = peft.get_peft_model(model, config).eval()
        assert differing_checks(model, ["cache", "batch"]) == []
        assert not same_bits(adapted(ids).logits, before)


def test_an_embedding_is_the_same_in_any_batch():
    model = package("sentence_transformers").SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2", device="cpu"
    )
    texts = [" ".join(["One fish, two fish."] * count) for count in (1, 2, 3, 5, 8, 13)]

    def same_alone():
        alone = model.encode(texts, batch_size=1)
        return (model.encode(texts) == alone).all(1).tolist(), alone

    stock_same, stock = same_alone()
    with samebits.invariant(model):
        same, embeddings = same_alone()
    assert all(same) and not all(stock_same)
    torch.testing.assert_close(embeddings, stock, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig", "IntxWeightOnlyConfig"]
)
def test_weight_only_quantisation_is_covered(config):
    quantization = package("torchao.quantization")
    model, ids = tiny_model("llama"), torch.tensor([random_ids(9)])
    dense = copy.deepcopy(model)
    quantization.quantize_(model, getattr(quantization, config)())
    assert differing_checks(model, ["cache"]) == ["cache"]
    stock = model(ids).logits
    assert not torch.allclose(stock, dense(ids).logits, atol=1e-3)
    with samebits.invariant(model):
        assert differing_checks(model, ["cache", "batch"]) == []
        torch.testing.assert_close(model(ids).logits, stock, atol=1e-4, rtol=0)


def test_one_activation_scale_for_the_whole_call_is_refused():
    quantization, model = package("torchao.quantization"), tiny_model("llama")
    config = quantization.Int8DynamicActivationInt8WeightConfig(
        granularity=quantization.PerTensor()
    )
    quantization.quantize_(model, config)
    with pytest.raises(samebits.NotInvariantError), samebits.invariant(model):
        model(torch.tensor([random_ids(9)]))
