"""Prompt files as people save them, and those that are refused."""

import json

import pytest

from samebits._core.errors import UsageError
from samebits._hf.prompts import read_prompts

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeffOne, two\r\n\r\n  \r\n{braces} too\r\n", ["One, two", "{braces} too"]),
        ("a.txt", "42\n[1, 2]", ["42", "[1, 2]"]),
        ("a.txt", '{"prompt": "a\\nb"}\n\n{"text": "é"}', ["a\nb", "é"]),
        ("a.jsonl", '\ufeff"a"\r\n{"id": 1, "prompt_token_ids": [0, 2]}\r\n', ["a", [0, 2]]),
        ("a.json", json.dumps([{"prompt": "a"}, {"messages": CHAT}], indent=2), ["a", CHAT]),
        ("a.txt", json.dumps(["a", "b\nc"], indent=2), ["a", "b\nc"]),
        ("a.txt", "[[1, 2], [3]]", [[1, 2], [3]]),
        ("a.JSON", '["a", "b"]', ["a", "b"]),
    ],
)
def test_prompt_files_as_people_save_them(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content.encode())
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no prompts"),
        (b" \r\n\n", "holds no prompts"),
        (b'{"prompt": "a"}\n{"prompt": "b"', "line 2: not valid JSON"),
        (b'{"prompt": "a"}\n\n{"question": "b"}', 'line 3: expected "prompt"'),
        (b'["a",\n "b",]', "not valid JSON"),
        (b'{"prompt": ""}', "line 1: the prompt is empty"),
        (b'{"prompt": [1.5]}', "list of integers"),
        ("hello".encode("utf-16"), "not UTF-8"),
        ("hello".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_bad_prompt_files(tmp_path, content, message):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_prompts(tmp_path / "prompts")
