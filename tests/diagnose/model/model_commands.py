"""Running the commands in this process, on tiny models saved to a folder."""

import json

import pytest

from command_line import samebits
from samebits._core.records.files import read_records
from tiny_models import random_ids, tiny_model


class Commands:
    def __init__(self, folder):
        self.folder = folder
        self.out, self.prompts = folder / "records.jsonl", folder / "prompts.jsonl"
        lines = [{"prompt_token_ids": random_ids(4 + n, n) * 2} for n in range(2)]
        self.prompts.write_text("".join(json.dumps(line) + "\n" for line in lines))

    def save(self, kind, **changes):
        tiny_model(kind, **changes).save_pretrained(self.folder / kind)
        return self.folder / kind

    def run(self, *words):
        """The exit status, and all that was printed as one line."""
        status, out, err = samebits(*words)
        return status, " ".join((out + err).split())

    def model(self, path, *words, tokens=8):
        given = ["--prompts", self.prompts, "--tokens", tokens, "--out", self.out]
        status, text = self.run("model", path, *given, *words)
        return status, text, list(read_records(self.out, pytest.fail))[-1]


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Commands(tmp_path)


def diagnoses(record):
    return {name: result.diagnosis or result.verdict for name, result in record.checks.items()}
