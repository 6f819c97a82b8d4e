import json
import math
import os
import zipfile

import numpy as np
import pytest
import torch
from diagnose_testing import write
from safetensors.torch import save_file

from command_line import samebits
from samebits._base.errors import UsageError
from samebits._traces.read import TEXT_LIMIT_MIB, read_trace

TOKENS = [5, 7]
TOP = [{5: -0.25, 6: -2.0}, {7: -0.5, 5: -1.5}]
TEXT = {5: " a", 6: " b", 7: "c"}
NATIVE = {"prompt_token_ids": [1, 2], "token_ids": TOKENS, "top_logprobs": TOP}


def entries(name=lambda n: {"id": n, "token": TEXT[n]}, key="logprob", value=float):
    return [
        name(token)
        | {key: value(top[token])}
        | {f"top_{key}s": [name(n) | {key: value(v)} for n, v in reversed(top.items())]}
        for token, top in zip(TOKENS, TOP, strict=True)
    ]


def text_maps(name):
    return {
        "tokens": [name(token) for token in TOKENS],
        "token_logprobs": [top[token] for token, top in zip(TOKENS, TOP, strict=True)],
        "top_logprobs": [{name(n): v for n, v in top.items()} for top in TOP],
    }


SGLANG = {
    "meta_info": {
        "prompt_tokens": 2,
        "input_token_logprobs": [[None, 1, None], [-3.0, 2, None]],
        "output_token_logprobs": [[-0.25, 5, None], [-0.5, 7, None]],
        "output_top_logprobs": [[[v, n, None] for n, v in top.items()] for top in TOP],
    }
}
VLLM = {"choices": [{"logprobs": text_maps("token_id:{}".format), "prompt_token_ids": [1, 2]}]}
REPLIES = {
    "native": NATIVE,
    "sglang": SGLANG,
    "vllm completion": VLLM,
    "vllm chat": {
        "prompt_token_ids": [1, 2],
        "choices": [
            {
                "message": {},
                "token_ids": TOKENS,
                "logprobs": {"content": entries(lambda n: {"token": f"token_id:{n}"})},
            }
        ],
    },
    "llama.cpp": {"prompt": [1, 2], "tokens": [], "completion_probabilities": entries()},
    "llama.cpp after sampling": {
        "prompt": [1, 2],
        "completion_probabilities": entries(key="prob", value=math.exp),
    },
    "batch job": {"custom_id": "x", "response": {"status_code": 200, "body": VLLM}},
    "logged with its request": {
        "request": {"prompt": [1, 2]},
        "response": {"choices": [{"logprobs": {"content": entries()}}]},
    },
}


def read(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


@pytest.mark.parametrize("name", REPLIES)
def test_every_engine_reads_as_the_same_trace(tmp_path, name):
    (one,) = read(tmp_path, json.dumps(REPLIES[name])).generations
    assert (one.prompt, one.tokens) == ([1, 2], TOKENS)
    assert one.top == [pytest.approx(step) for step in TOP]


def test_openai_tokens_stay_text_and_partial_characters_stay_bytes(tmp_path):
    names = {5: " a", 6: "bytes:\\xe2\\x80", 7: "c"}
    reply = {"choices": [{"logprobs": text_maps(names.get)}], "usage": {"prompt_tokens": 9}}
    (one,) = read(tmp_path, json.dumps(reply)).generations
    assert (one.tokens, one.prompt, one.prompt_length) == ([b" a", b"c"], None, 9)
    assert one.top[0] == {b" a": -0.25, b"\xe2\x80": -2.0}


def test_an_echoed_prompt_is_split_off(tmp_path):
    logprobs = {"tokens": ["x", " y", " z"], "token_logprobs": [None, -1.0, -2.0]}
    reply = {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": 2}}
    (one,) = read(tmp_path, json.dumps(reply)).generations
    assert (one.prompt, one.tokens, one.top) == ("x y", [b" z"], [{b" z": -2.0}])


def test_tokens_that_llamacpp_leaves_out_are_restored_or_end_the_sequence(tmp_path):
    first, second = entries()
    listed = [first, second | {"token": "é"}, first]
    reply = {"completion_probabilities": listed, "tokens_predicted": 4}
    (one,) = read(tmp_path, json.dumps(reply | {"tokens": [5, 99, 7, 5]})).generations
    assert (one.tokens, one.top) == ([5, 99, 7, 5], [TOP[0], {}, {}, TOP[0]])
    trace = read(tmp_path, json.dumps(reply))
    assert trace.generations[0].tokens == [5]
    assert "left out tokens" in trace.warnings[0]


LINE = json.dumps(NATIVE)


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{LINE}\n{LINE}",
        f"{LINE}\r\n\r\n{LINE}\r\n",
        f"\n  {LINE}{LINE}\n\n",
        json.dumps(NATIVE, indent=2) + "\n" + json.dumps(NATIVE, indent="\t"),
        json.dumps([NATIVE, NATIVE], indent=1),
    ],
)
def test_json_as_people_save_it(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, f"{LINE}\n{LINE}\n")


@pytest.mark.parametrize(
    "content",
    [
        "1, 22, 3\n4, 5\n",
        "\ufeff1 22 3\r\n\r\n4\t5",
        "|1|22|3|\n4 | 5\n",
        "1;22;3\n4;5;\n",
        '```\n"1","22","3"\n"4","5",,\n```',
        "[[1, 22, 3], [4, 5]]",
        "[1, 22, 3]\n[4, 5]",
        "[[ 1 22\n  3]\n [ 4  5]]",
        "# ids\ntensor([ 1, 22,  3])\ntensor([4, 5])",
    ],
)
def test_bare_token_ids(tmp_path, content):
    trace = read(tmp_path, content)
    assert [one.tokens for one in trace.generations] == [[1, 22, 3], [4, 5]]
    assert trace.evidence == "tokens"


def test_a_column_of_ids_is_one_sequence(tmp_path):
    trace = read(tmp_path, "1\n22\n3\n")
    assert [one.tokens for one in trace.generations] == [[1, 22, 3]]
    assert trace.warnings


def test_placeholders_and_clamps_are_missing_values(tmp_path):
    top = [{1: 0.0}, {2: -0.5, 3: -9999, 4: -3.4e38, 5: None, 6: -math.inf}, {1: 0.0, 2: -20.0}]
    trace = read(tmp_path, json.dumps({"token_ids": [1, 2, 1], "top_logprobs": top}))
    assert trace.generations[0].top == [{}, {2: -0.5}, {1: 0.0, 2: -20.0}]
    assert "1 step" in trace.warnings[0] and "4 clamped" in trace.warnings[1]


def test_a_servers_own_clamp_is_found(tmp_path):
    top = [{1: -0.01 * n, 2: -100.0} for n in range(1, 7)]
    trace = read(tmp_path, json.dumps({"token_ids": [1] * 6, "top_logprobs": top}))
    assert all(list(step) == [1] for step in trace.generations[0].top)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "holds no tokens"),
        ("[]", "holds no tokens"),
        ("1, 2, ..., 9", "'...' is not a token id"),
        ("1,#N/A,3", "'#N/A' is not a token id"),
        ("1,,3", "one token id between"),
        ("13;29 973", "one token id between"),
        ("1 -2", "'-2' is not a token id"),
        ("1 2".encode("utf-16"), "UTF-8"),
        (f"{LINE}\n{LINE[:-9]}", "line 2: not valid JSON"),
        ("[" * 100_000 + "{", "not valid JSON"),
        ("[1.5, 2]", "expected an object"),
        ('{"text": "hello"}', "keys are: text"),
        ('{"token_ids": [1, "a"]}', r"token_ids\[1\]"),
        ('{"token_ids": [1, -1]}', r"token_ids\[1\]"),
        ('{"token_ids": [1, 2], "top_logprobs": [{"1": -1}]}', "1 entries for 2 tokens"),
        ('{"token_ids": [1], "top_logprobs": [{"the": -1}]}', "keyed by token id"),
        ('{"token_ids": [1], "top_logprobs": [{"1": NaN}]}', "step 0 has a NaN"),
        ('{"choices": [{"text": "hi", "logprobs": null}]}', "Ask the server for logprobs"),
        ('{"error": {"message": "overloaded"}}', "overloaded"),
        ('data: {"choices": []}', "streamed"),
        ('{"choices": [{"delta": {}}]}', "streamed"),
        (b"\x93NUMPY\x01", "cannot read"),
        (b"PK\x03\x04 cut short", "cannot read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_names_its_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, content)


def test_a_missing_file_a_folder_and_a_file_past_the_limit(tmp_path):
    (tmp_path / "big").touch()
    os.truncate(tmp_path / "big", TEXT_LIMIT_MIB * 2**20 + 1)
    for name, cause in {"none": "cannot read", ".": "not a regular", "big": "128 MiB"}.items():
        refused = samebits("diagnose", tmp_path / name)
        assert refused.status == 2 and cause in refused.err


LOGITS = torch.randn(2, 3, 11, generator=torch.Generator().manual_seed(0)).bfloat16()
FLOATS = LOGITS.float().numpy()
SAVERS = {
    "npy": lambda file: np.save(file, FLOATS),
    "npz": lambda file: np.savez_compressed(file, logits=FLOATS, other=FLOATS[0]),
    "npz, an array a sequence": lambda file: np.savez(file, *FLOATS),
    "safetensors": lambda file: save_file({"scores": LOGITS}, file.name),
    "pt": lambda file: torch.save(LOGITS.clone().requires_grad_(), file),
    "pt, a list of sequences": lambda file: torch.save(list(LOGITS), file),
    "pt, as generate gives it": lambda file: torch.save(LOGITS.unbind(1), file),
    "old pt": lambda file: torch.save(LOGITS, file, _use_new_zipfile_serialization=False),
}


def saved(tmp_path, save):
    with (tmp_path / "trace").open("wb") as file:
        save(file)
    return read_trace(tmp_path / "trace")


@pytest.mark.parametrize("name", SAVERS)
def test_full_logits(tmp_path, name):
    generations = saved(tmp_path, SAVERS[name]).generations
    assert [one.tokens for one in generations] == FLOATS.argmax(-1).tolist()
    assert np.array_equal(generations[1].logits.read(1, 3), FLOATS[1, 1:])


def test_ids_beside_the_logits(tmp_path):
    ids = {"token_ids": [[1, 2, 3], [4, -1, -1]], "prompt_token_ids": [[-1, 9], [8, 7]]}
    trace = saved(tmp_path, lambda file: np.savez(file, logits=FLOATS, **ids))
    assert [(g.prompt, g.tokens) for g in trace.generations] == [([9], [1, 2, 3]), ([8, 7], [4])]
    trace = saved(tmp_path, lambda file: np.savez(file, logits=FLOATS[0], input_ids=[4, 5, 6]))
    assert [(g.prompt, g.tokens, g.forced) for g in trace.generations] == [([4], [5, 6], True)]
    trace = saved(tmp_path, lambda file: np.save(file, np.array([[1, 2], [3, 4]])))
    assert [one.tokens for one in trace.generations] == [[1, 2], [3, 4]]


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_array_files_that_are_refused(tmp_path):
    broken, marker = FLOATS.copy(), Marker(tmp_path / "ran")
    broken[1, 2, 4] = np.nan

    def archive(file):
        with zipfile.ZipFile(file, "w") as packed:
            packed.writestr("trace.jsonl", LINE)

    for save, cause in (
        (lambda file: np.save(file, broken), "sequence 1, step 2 has NaN"),
        (lambda file: np.save(file, FLOATS[None]), "has the shape"),
        (lambda file: np.savez(file, logits=FLOATS, token_ids=[1]), "token ids for 1"),
        (lambda file: np.savez(file, logits=FLOATS[0], token_ids=[1] * 4), "4 tokens but 3 rows"),
        (lambda file: torch.save({"logits": marker}, file), "never loaded"),
        (lambda file: np.save(file, np.array([marker])), "cannot read"),
        (archive, "Unpack"),
    ):
        with pytest.raises(UsageError, match=cause):
            saved(tmp_path, save)
    assert not marker.path.exists()


def test_one_reply_without_a_model_asks_for_the_model_and_its_prompt(tmp_path):
    reply = {"choices": [{"message": {}, "logprobs": {"content": entries()}}]}
    found = samebits("diagnose", write(tmp_path / "chat.json", [reply]))
    assert found.status == 3 and "--model" in found.out and "--prompts" in found.out
