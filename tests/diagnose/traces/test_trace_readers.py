import json
import math
import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from command_line import samebits
from diagnose_testing import write
from engine_replies import NATIVE, entries
from samebits._core.errors import UsageError
from samebits._diagnose.traces.read import TEXT_LIMIT_MIB, read_trace
from samebits._diagnose.traces.trace import Detail


def read(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(path)


LINE = json.dumps(NATIVE)


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{LINE}\n{LINE}",
        f"{LINE}\r\n\r\n{LINE}\r\n",
        f"```json\n{LINE}\n{LINE}\n```",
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
        '"1"," 22"," 3"\n"4"," 5"',
        '```\n"1","22","3"\n"4","5",,\n```',
        "[[1, 22, 3], [4, 5]]",
        "[1, 22, 3]\n[4, 5]",
        "[[ 1 22\n  3]\n [ 4  5]]",
        "# ids\ntensor([ 1, 22,  3])\ntensor([4, 5])",
    ],
)
def test_bare_token_ids(tmp_path, content):
    trace = read(tmp_path, content)
    assert [generation.tokens for generation in trace.generations] == [[1, 22, 3], [4, 5]]
    assert trace.detail is Detail.TOKENS


@pytest.mark.parametrize(
    "table",
    [
        "| step | base | draft |\n|--:|---|---|\n| 0 | 13 | 13 |\n| 1 | 7 | 9 |\n| 2 | 40 | |",
        "Outputs:\n\n| base | text | draft |\n|-|-|-|\n|13|a|13|\n|7|b|**9**|\n|40|c||\n\nWhy?",
        "| run | 0 | 1 | 2 |\n|---|---|---|---|\n| base | 13 | 7 | 40 |\n| draft | 13 | 9 |",
        "| run | ids |\n|:-|:-|\n| base | `[13, 7, 40]` |\n| draft | `[13, 9]` |",
        "base | draft\n--- | ---\n13, 7, 40 | 13, 9",
    ],
)
def test_a_markdown_table_of_two_runs_is_a_pair(tmp_path, table):
    sides = [(g.side, g.tokens) for g in read(tmp_path, table).generations]
    assert sides == [("base", [13, 7, 40]), ("draft", [13, 9])]
    assert samebits("diagnose", tmp_path / "trace", "--json").json["sequences"][0]["tokens"] == [
        7,
        9,
    ]


def test_a_markdown_table_whose_first_row_is_ids(tmp_path):
    trace = read(tmp_path, "| 13 | 7 | 40 |\n|---|---|---|\n| 5 | 6 | 7 |")
    assert [g.tokens for g in trace.generations] == [[13, 7, 40], [5, 6, 7]]


RANKED = "[{7: Logprob(logprob=-0.5, rank=1, decoded_token=' a'), 9: Logprob(logprob=-1.5)}]"


@pytest.mark.parametrize(
    "printed",
    [
        "[{7: -0.5, 9: -1.5}]",
        "{9: -1.5, 7: -0.5}",
        '[{"7": -0.5, "9": -1.5}]',
        "[[{7: -0.5, 9: -1.5}]]",
        "[[(-0.5, 7, None), (-1.5, 9, None)]]",
        f"```python\nlogprobs: {RANKED}\n```",
        f"CompletionOutput(index=0, text=' a', token_ids=array('l', [7]), logprobs={RANKED})",
        f"[RequestOutput(outputs=[CompletionOutput(token_ids=(7,), logprobs={RANKED})])]",
        f"RequestOutput(request_id=cmpl-a-0, prompt='Hi', outputs=[CompletionOutput(token_ids=[7], "
        f"logprobs={RANKED}, finish_reason=length, stop_reason=None)], finished=True)",
        "[{7: np.float32(-0.5), 9: tensor(-1.5, device='cuda:0')}]",
        "{'token_ids': [7], 'top_logprobs': [{7: -0.5, 9: -1.5}], 'seed': None}",
    ],
)
def test_logprobs_as_python_prints_them(tmp_path, printed):
    (generation,) = read(tmp_path, printed).generations
    assert (generation.tokens, generation.top) == ([7], [{7: -0.5, 9: -1.5}])


def test_a_digit_among_texts_is_no_token_id(tmp_path):
    (generation,) = read(tmp_path, "[{' a': -0.5, '9': -1.5}, {'7': -0.25}]").generations
    assert generation.top == [{b" a": -0.5, b"9": -1.5}, {b"7": -0.25}]


TABLE = "| town | people |\n|---|---|\n| Ashby | 900 |\n| Brent | 750 |\n| Crewe | 20 |"


@pytest.mark.parametrize(
    "changed", [f"{TABLE}\nIn 1999.", f"{TABLE}\nIn 1998.".replace("Brent", "Brant")]
)
def test_answers_that_differ_beside_the_numbers_of_a_table_are_not_identical(tmp_path, changed):
    for name, text in {"a": f"{TABLE}\nIn 1998.", "b": changed}.items():
        (tmp_path / name).write_text(text)
    assert samebits("diagnose", tmp_path / "a", tmp_path / "b").status == 3


def test_the_word_inf_beside_a_table_is_no_overflow(tmp_path):
    (tmp_path / "a").write_text(f"{TABLE}\nThe inf is 20.")
    assert samebits("diagnose", tmp_path / "a", tmp_path / "a").status == 0


@pytest.mark.parametrize(
    "text",
    [
        "It was 1, 2 or so.",
        "```\nprint(x)\n```",
        "[sic] he said",
        "is_sorted = check_it([2])",
        f"{'The towns grew quickly. ' * 4}\n\n{TABLE}",
    ],
    ids=lambda text: text[:10],
)
def test_anything_else_is_generated_text(tmp_path, text):
    (tmp_path / "other").write_text(f"{text[:3]}?!\nand so on")
    assert read(tmp_path, f"{text}\r\n").generations[0].text == (text,)
    result = samebits("diagnose", tmp_path / "trace", tmp_path / "other")
    assert result.status == 3 and "character 3" in result.words
    assert "If it is generated text" in samebits("diagnose", tmp_path / "trace").err


def test_a_column_of_ids_is_one_sequence(tmp_path):
    trace = read(tmp_path, "1\n22\n3\n")
    assert [generation.tokens for generation in trace.generations] == [[1, 22, 3]]
    assert trace.warnings


def test_placeholders_and_clamps_are_missing_values(tmp_path):
    top = [{1: 0.0}, {2: -0.5, 3: -9999, 4: -3.4e38, 5: None, 6: -math.inf}, {1: 0.0, 2: -20.0}]
    trace = read(tmp_path, json.dumps({"token_ids": [1, 2, 1], "top_logprobs": top}))
    assert trace.generations[0].top == [{}, {2: -0.5}, {1: 0.0, 2: -20.0}]
    assert [(w.kind, w.facts["count"]) for w in trace.warnings] == [
        ("placeholders", 1),
        ("clamped", 4),
    ]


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
        ('13,"5,618",338', "5,618 could be one id or several"),
        ("13, 29,973, 338", "29,973 could be one id or several"),
        ("| a | b |\n|---|---|\n| 13 | 13 |\n| 5,618 | 7 |", "5,618 could be one id or several"),
        (f"$ curl localhost:8000\n{LINE}", "other lines around it"),
        ("logprobs = [{7: -0.5, 9: -1.5}, ...]", "cut short"),
        ("1 -2", "'-2' is not a token id"),
        ("1 2".encode("utf-16"), "UTF-8"),
        (f"{LINE}\n{LINE[:-9]}", "line 2: not valid JSON"),
        ("[" * 100_000 + "{", "not valid JSON"),
        ("[1.5, 2]", "expected an object"),
        ('{"answer": "hello"}', "keys are: answer"),
        ('{"token_ids": [1, "a"]}', r"token_ids\[1\]"),
        ('{"token_ids": [1, 2], "top_logprobs": [{"1": -1}]}', "1 entries for 2 tokens"),
        ('{"token_ids": [1], "top_logprobs": [{"the": -1}]}', "keyed by token id"),
        ('{"token_ids": [1], "top_logprobs": [{"1": NaN}]}', "step 0 has a NaN"),
        ('{"error": {"message": "overloaded"}}', "overloaded"),
        ('data: {"choices": []}', "holds no tokens"),
        ('{"choices": [{"delta": {}}]}', "holds no tokens"),
        (", 1, 2", "cell 1 is empty"),
        ("[;1;2]", "cell 1 is empty"),
        ("||1|2|", "cell 1 is empty"),
        ("1\t\t2", "cell 2 is empty"),
        ('{"token_ids": [1], "temperature": NaN}', "temperature must be a finite number"),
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
    assert [generation.tokens for generation in generations] == FLOATS.argmax(-1).tolist()
    assert np.array_equal(generations[1].logits.read(1, 3), FLOATS[1, 1:])


def test_ids_beside_the_logits(tmp_path):
    ids = {"token_ids": [[1, 2, 3], [4, -1, -1]], "prompt_token_ids": [[-1, 9], [8, 7]]}
    trace = saved(tmp_path, lambda file: np.savez(file, logits=FLOATS, **ids))
    assert [(g.prompt, g.tokens) for g in trace.generations] == [([9], [1, 2, 3]), ([8, 7], [4])]
    trace = saved(tmp_path, lambda file: np.savez(file, logits=FLOATS[0], input_ids=[4, 5, 6]))
    assert [(g.prompt, g.tokens, g.forced) for g in trace.generations] == [([4], [5, 6], True)]
    trace = saved(tmp_path, lambda file: np.save(file, np.array([[1, 2], [3, 4]])))
    assert [generation.tokens for generation in trace.generations] == [[1, 2], [3, 4]]


def test_logits_that_no_token_follows_are_still_compared(tmp_path):
    changed = FLOATS[0].copy()
    changed[-1, 0] += 1
    for name, logits in (("a", FLOATS[0]), ("b", changed)):
        np.savez(tmp_path / name, logits=logits, input_ids=[4, 5, 6])
    assert samebits("diagnose", tmp_path / "a.npz", tmp_path / "a.npz").status == 0
    result = samebits("diagnose", tmp_path / "a.npz", tmp_path / "b.npz")
    assert result.status == 3 and "logits after the last token" in result.words


@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_raw_float32_needs_its_width(tmp_path, scale):
    path, logits = tmp_path / "logits.bin", FLOATS[0] * np.float32(scale)
    logits.tofile(path)
    (generation,) = read_trace(path, 11).generations
    assert np.array_equal(generation.logits.read(0, 3), logits)
    for width in (None, 7):
        with pytest.raises(UsageError, match="--width"):
            read_trace(path, width)


def test_raw_float32_that_starts_with_masks_or_nan(tmp_path):
    path, row = tmp_path / "logits.bin", np.arange(40, dtype="f4")
    for start in (0, -np.inf, -3.4e38, 1e-6):
        row[:20] = start
        row.tofile(path)
        assert read_trace(path, 40).generations[0].tokens == [39]
    (row * np.nan).tofile(path)
    with pytest.raises(UsageError, match="NaN"):
        read_trace(path, 40)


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
        (lambda file: np.savez(file, logits=FLOATS, token_ids=[1]), "token_ids for 1"),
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
    result = samebits("diagnose", write(tmp_path / "chat.json", [reply]))
    assert result.status == 3 and "--model" in result.out and "--prompts" in result.out
