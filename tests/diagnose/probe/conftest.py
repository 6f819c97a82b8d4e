import sys

import pytest


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("SAMEBITS_MACHINE", raising=False)
    monkeypatch.setattr("samebits._diagnose.probe.trials.PAUSE", 0)
    if "sniffio" not in sys.modules:  # httpcore searches for it six times in each request
        monkeypatch.setitem(sys.modules, "sniffio", None)


@pytest.fixture
def _short_prompts(monkeypatch):
    """Leave out the prompts that are made to a length, which are half of a probe's requests."""
    monkeypatch.setattr("samebits._diagnose.probe.lengths.TEST_LENGTHS", (40,))
