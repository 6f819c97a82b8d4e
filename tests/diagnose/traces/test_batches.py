"""What trainers and forward passes save means the same in every file format."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from command_line import samebits
from samebits._core.errors import UsageError
from samebits._diagnose.traces.read import read_trace

SAVERS = {
    "json": lambda batch, path: path.write_text(
        json.dumps({k: v.tolist() for k, v in batch.items()})
    ),
    "pt": torch.save,
    "npz": lambda batch, path: np.savez(path, **batch),
    "safetensors": save_file,
}


def saved(folder, kind, **batch):
    SAVERS[kind](
        {key: torch.as_tensor(x).clone() for key, x in batch.items()}, folder / f"a.{kind}"
    )
    return folder / f"a.{kind}"


PROMPTS, PROMPT_MASK = [[0, 0, 5], [6, 7, 8]], [[0, 0, 1], [1, 1, 1]]
OUTPUTS, OUTPUT_MASK = [[9, 10, 11], [12, 0, 0]], [[1, 1, 1], [1, 0, 0]]
LOGPROBS = [[-0.5, -1.5, -2.5], [-3.5, float("nan"), 0.0]]
WHOLE, MASK = np.hstack([PROMPTS, OUTPUTS]), np.hstack([PROMPT_MASK, OUTPUT_MASK])
TRAINERS = {
    "TRL": {"prompt_ids": PROMPTS, "prompt_mask": PROMPT_MASK, "completion_ids": OUTPUTS}
    | {"completion_mask": OUTPUT_MASK, "old_per_token_logps": LOGPROBS, "advantages": [0.5, 1.0]},
    "verl": {"prompts": PROMPTS, "responses": OUTPUTS, "input_ids": WHOLE, "attention_mask": MASK}
    | {"position_ids": (MASK.cumsum(1) - 1).clip(0), "rollout_log_probs": LOGPROBS},
    "OpenRLHF": {"sequences": WHOLE, "attention_mask": MASK}
    | {"action_mask": np.pad(OUTPUT_MASK, ((0, 0), (2, 0))).astype(bool)}
    | {"action_log_probs": np.pad(LOGPROBS, ((0, 0), (2, 0)))},
    "labels": {
        "input_ids": WHOLE,
        "attention_mask": MASK,
        "log_probs": np.pad(LOGPROBS, ((0, 0), (2, 0))),
    }
    | {"labels": np.where(np.pad(OUTPUT_MASK, ((0, 0), (3, 0))), WHOLE, -100)},
    "negative ids": {"prompt_token_ids": np.where(PROMPT_MASK, PROMPTS, -1), "logprobs": LOGPROBS}
    | {"token_ids": np.where(OUTPUT_MASK, OUTPUTS, -100)},
}


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_trainer_reads_alike_in_every_format(tmp_path, trainer, kind):
    trace = read_trace(saved(tmp_path, kind, temperature=0.7, **TRAINERS[trainer]))
    assert [(g.prompt, g.top) for g in trace.generations] == [
        ([5], [{9: -0.5}, {10: -1.5}, {11: -2.5}]),
        ([6, 7, 8], [{12: -3.5}]),
    ]
    assert {(g.sampling.temperature, g.unused) for g in trace.generations} == {(0.7, ())}


@pytest.mark.parametrize("kind", SAVERS)
def test_verls_sets_of_logprobs_do_not_depend_on_the_order_of_keys(tmp_path, kind):
    names = "log_probs", "ref_log_prob", "old_log_probs", "rollout_log_probs"
    sets = {name: np.array(LOGPROBS) * (n + 1) for n, name in enumerate(names)}
    extras = {"rm_scores": np.zeros((2, 3)), "routed_experts": np.ones((2, 6, 2, 2), int)}
    batch = sets | TRAINERS["verl"] | sets | extras | {"response_mask": OUTPUT_MASK}
    generations = read_trace(saved(tmp_path, kind, **batch)).generations
    assert [(g.side, g.top[0], g.forced, g.unused) for g in generations[:2]] == [
        ("rollout_log_probs", {9: -2.0}, False, ()),
        ("old_log_probs", {9: -1.5}, True, ()),
    ]


@pytest.mark.parametrize(
    ("trainer", "more"),
    [
        (
            "OpenRLHF",
            {"prompts": ["a", "b"], "labels": ["42", "7"], "values": None, "index": [0, 1]},
        ),
        ("OpenRLHF", {"prompts": [], "labels": [], "info": {"reward": torch.ones(2)}}),
        ("verl", {"meta_info": {"eos_token_id": 2}, "hidden_states": torch.ones(2, 6, 8)}),
        ("TRL", {"num_items_in_batch": torch.tensor(4), "ref_per_token_logps": None}),
    ],
)
def test_a_trainers_other_fields_change_nothing(tmp_path, trainer, more):
    path = saved(tmp_path, "pt", **TRAINERS[trainer])
    plain = read_trace(path).generations
    torch.save(torch.load(path) | more, path)
    assert [(g.prompt, g.top, g.logits, g.unused) for g in read_trace(path).generations] == [
        (g.prompt, g.top, None, ()) for g in plain
    ]


@pytest.mark.parametrize("key", ["logits", "scores", "logprobs"])
def test_rows_of_logits_are_identical_in_json_and_in_an_array_file(tmp_path, key):
    batch = {"input_ids": [[1, 2, 3]], key: -torch.rand(1, 3, 7)}
    paths = (saved(tmp_path, kind, **batch) for kind in ("json", "safetensors"))
    assert samebits("diagnose", *paths).status == 0


def test_a_tools_output_is_context_and_packed_documents_stand_alone(tmp_path):
    turns = {"prompt_ids": [1], "completion_ids": [2, 3, 4, 5], "response_mask": [1, 0, 0, 1]}
    packed = {"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 0, 1, 2], "logits": np.eye(5, 9)}
    for batch, expected in (
        (turns, [([1], [2]), ([1, 2, 3, 4], [5])]),
        (packed, [([1], [2]), ([3], [4, 5])]),
    ):
        generations = read_trace(saved(tmp_path, "pt", **batch)).generations
        assert [(g.prompt, g.tokens) for g in generations] == expected
    assert generations[1].logits.read(0, 2).argmax(1).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"attention_mask": [1, 0]}, "attention_mask has 2 entries"),
        ({"attention_mask": [-1e9, 0, 0, 0]}, "1 for a token and 0 for padding"),
        ({"attention_mask": [1, 1, 2, 2]}, "1 for a token and 0 for padding"),
        ({"labels": [-100, 3, 4, -100]}, "unshifted"),
        ({"prompts": [1, 2], "responses": [4, 3]}, "not the prompt followed by responses"),
    ],
)
def test_a_field_that_would_be_misread_is_refused(tmp_path, fields, cause):
    with pytest.raises(UsageError, match=cause):
        read_trace(saved(tmp_path, "npz", input_ids=[1, 2, 3, 4], **fields))


@pytest.fixture(scope="module")
def padded(fp32):
    real = torch.randint(1, 211, (4, 14), generator=torch.Generator().manual_seed(0))
    ids = torch.nn.functional.pad(real, (5, 0))
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize("kind", ["pt", "json"])
def test_an_engine_that_ignores_its_mask_is_the_faulty_one(fp32, padded, tmp_path, kind):
    for inputs, status in ((padded, 0), ({"input_ids": padded["input_ids"]}, 1)):
        path = saved(tmp_path, kind, **padded, logits=fp32.model(**inputs).logits)
        assert fp32.diagnose(path).status == status


def test_padding_without_its_mask_leaves_no_verdict(fp32, padded, tmp_path):
    tokens = {"prompt_token_ids": padded["input_ids"], "token_ids": torch.ones(4, 9, dtype=int)}
    assert "padding with no attention_mask" in fp32.diagnose(saved(tmp_path, "pt", **tokens)).words


@pytest.mark.parametrize(
    "field",
    [
        {"position_ids": torch.arange(19).repeat(4, 1) * 2},
        {"pixel_values": torch.ones(4, 3, 2, 2)},
        {"visible": torch.arange(19).repeat(4, 1) > 3},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_cannot_be_applied_leaves_no_verdict(fp32, padded, tmp_path, field):
    result = fp32.diagnose(
        saved(tmp_path, "pt", **padded, **field, logits=fp32.model(**padded).logits)
    )
    assert result.status == 3 and f"{next(iter(field))} could not be applied" in result.words


@pytest.mark.parametrize(("shift", "verdicts"), [(0, ["rounding"] * 2), (1, ["rounding", "fault"])])
def test_one_file_with_the_samplers_and_the_trainers_logprobs_is_a_pair(
    fp32, tmp_path, shift, verdicts
):
    tokens = torch.tensor([text.tokens for text in fp32.texts])
    logprobs = torch.stack(fp32.logits).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
    prompts = [[-1] * (20 - len(text.prompt)) + text.prompt for text in fp32.texts]
    values = {"rollout_log_probs": logprobs, "old_log_probs": logprobs.roll(shift, 1) - 1e-7}
    result = fp32.diagnose(
        saved(tmp_path, "pt", prompts=prompts, responses=tokens, **values), "--json"
    )
    assert [trace["verdict"] for trace in result.json["traces"]] == verdicts
    assert result.json["traces"][1]["name"].endswith("[old_log_probs]")
