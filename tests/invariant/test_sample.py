import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

import samebits
from samebits import sample
from tiny_models import random_ids, tiny_model

OPTIONS = [{}, {"temperature": 0.7, "top_k": 20}, {"top_p": 0.8}, {"temperature": 0}]
ROW = torch.tensor([0.4, 0.05, 0.25, 0.0, 0.2, 0.1]).log()
DRAWS = 20_000


def tied_logits(rows=37, width=1031):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0)).bfloat16()


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_token_depends_only_on_its_row_seed_and_position(options, monkeypatch):
    logits, seeds, positions = tied_logits(), torch.arange(37) - 9, torch.arange(37) % 5
    state = torch.get_rng_state()
    together = sample(logits, seeds, positions, **options)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    alone = [sample(logits[[n]], [n - 9], n % 5, **options) for n in range(37)]
    assert torch.equal(torch.cat(alone), together)
    backwards = sample(logits.flip(0), seeds.flip(0), positions.flip(0), **options)
    assert torch.equal(backwards.flip(0), together)
    monkeypatch.setattr("samebits._invariant.sampling._BLOCK", 5000)
    for same in (logits.T.contiguous().T, logits.double(), logits.float().requires_grad_()):
        assert torch.equal(sample(same, seeds.numpy(), positions.int(), **options), together)
    assert torch.equal(logits, tied_logits())


@pytest.mark.parametrize("options", OPTIONS[:3], ids=str)
def test_threads_change_nothing(options):
    logits, threads, found = tied_logits(5, 50_021), torch.get_num_threads(), set()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.add(tuple(sample(logits, range(5), 0, **options).tolist()))
    finally:
        torch.set_num_threads(threads)
    assert len(found) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_gpu_draws_what_a_cpu_draws(options):
    logits, seeds = tied_logits(256, 50_021), torch.arange(256)
    drawn = sample(logits.cuda(), seeds.cuda(), seeds, **options)
    assert drawn.is_cuda
    assert torch.equal(drawn.cpu(), sample(logits, seeds, seeds, **options))


@pytest.mark.parametrize("varied", ["seeds", "positions"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.4, 0.05, 0.25, 0, 0.2, 0.1]),
        ({"temperature": 0.5}, [0.16, 0.0025, 0.0625, 0, 0.04, 0.01]),
        ({"top_k": 2}, [0.4, 0, 0.25, 0, 0, 0]),
        ({"top_k": 99, "top_p": 1}, [0.4, 0.05, 0.25, 0, 0.2, 0.1]),
        ({"top_p": 0.7}, [0.4, 0, 0.25, 0, 0.2, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0.4, 0, 0.25, 0, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 0, 1, 1]),
    ],
    ids=str,
)
def test_the_distribution(options, weights, varied):
    given = {"seeds": 7, "positions": 7, varied: range(DRAWS)}
    counts = sample(ROW.expand(DRAWS, -1), **given, **options).bincount(minlength=6).numpy()
    expected = DRAWS * np.array(weights) / sum(weights)
    kept = expected > 0
    assert not counts[~kept].any()
    assert chisquare(counts[kept], expected[kept]).pvalue > 1e-4
    nearly = expected[kept] ** 1.2  # the test can tell a temperature that is a little off
    if len(set(nearly)) > 1:
        assert chisquare(counts[kept], nearly * DRAWS / nearly.sum()).pvalue < 1e-4


def test_a_long_tail_gets_its_share():
    logits = torch.full((400, 20_001), -math.log(20_000))
    logits[:, 0] = 0
    assert 160 < int((sample(logits, range(400), 0) > 0).sum()) < 240  # four standard deviations


def test_neighbouring_seeds_and_positions_are_independent():
    logits, n = torch.zeros(DRAWS, 4), torch.arange(DRAWS)
    base = sample(logits, n, n + 1)
    for seeds, positions in [(n + 1, n + 1), (n, n + 2), (n + 1, n), (-n - 1, n + 1)]:
        table = (4 * base + sample(logits, seeds, positions)).bincount().view(4, 4)
        assert chi2_contingency(table).pvalue > 1e-4


def test_every_seed_has_a_stream_of_its_own_and_keeps_it():
    seeds = [0, 1, -1, 2**32, 2**63 - 1, -(2**63), 2**64 - 1, 2**64, 2**200]
    drawn = sample(torch.zeros(len(seeds), 50_000), seeds, 3).tolist()
    assert len(set(drawn)) == len(seeds)
    assert drawn[:3] == [4934, 39532, 36518]  # users store seeds, so these may never change


def test_ties_go_to_the_lower_id():
    logits = torch.tensor([-1.0, -0.0, 0.0, 0.0, 0.0]).expand(200, -1)

    def drawn(**options):
        return set(sample(logits, range(200), 0, **options).tolist())

    assert drawn(temperature=0) == drawn(top_k=1) == drawn(top_p=1e-300) == {1}
    assert drawn(top_k=2) == drawn(top_k=4, top_p=0.5) == {1, 2}
    assert drawn(temperature=1e-320) == {1, 2, 3, 4}


def test_an_empty_batch():
    assert sample(torch.zeros(0, 5), [], []).shape == (0,)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.tensor([[0, 1], [0, math.nan]]), "temperature": 0}, "row 1 .* holds nan"),
        ({"logits": torch.tensor([[0, math.inf], [0, 1]])}, "row 0 .* holds inf"),
        ({"logits": torch.full((2, 3), -math.inf)}, "is all -inf"),
        ({"logits": torch.zeros(2, 1, 3)}, r"\[batch, vocabulary\]"),
        ({"logits": torch.zeros(2, 3).long()}, "must be floats"),
        ({"logits": [[0.0], [1.0]]}, "must be a tensor"),
        ({"seeds": [1]}, "1 values for 2 rows"),
        ({"seeds": torch.ones(2)}, "one integer for each row"),
        ({"seeds": None}, "one integer for each row"),
        ({"positions": torch.ones(2, 1).long()}, "one integer for each row"),
        ({"positions": [0, -1]}, "count from 0"),
        *(({"temperature": bad}, "temperature") for bad in (-1, math.nan, math.inf, None)),
        *(({"top_k": bad}, "top_k") for bad in (0, -1, 2.5, True)),
        *(({"top_p": bad}, "top_p") for bad in (0, 1.5, math.nan)),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=message):
        sample(**{"logits": torch.zeros(2, 3), "seeds": [1, 2], "positions": [0, 0]} | changes)


def test_the_documented_generate_gives_one_text_for_one_seed():
    page = (Path(__file__).parents[2] / "docs/guides/invariant.md").read_text()
    names = {"samebits": samebits, "torch": torch}
    exec(re.search(r"```python\n(def generate.*?)```", page, re.S)[1], names)
    model, prompt, calls = tiny_model("llama", torch.bfloat16), random_ids(4) * 2, []
    model.register_forward_hook(lambda *_: calls.append(1))

    def text(prompts, seeds, **options):
        ids = torch.tensor(prompts)
        found = names["generate"](
            model, ids, (ids != 0).long(), seeds, max_new_tokens=12, **options
        )
        return found[-1, -12:].tolist()

    alone = text([prompt], [5])
    assert alone != text([prompt], [6])
    assert alone == text([random_ids(11, 1), [0, 0, 0, *prompt]], [9, 5])
    assert alone == text([prompt], [5], prompt_lookup_num_tokens=4)
    assert alone == text([prompt], [5], assistant_model=tiny_model("qwen3"))
    twin = tiny_model("llama", torch.bfloat16)
    twin.generation_config.assistant_confidence_threshold = 0.0
    calls.clear()
    assert alone == text([prompt], [5], assistant_model=twin)
    assert len(calls) < 6  # it shares the noise, so its drafts are accepted
