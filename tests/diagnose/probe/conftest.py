import pytest


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("SAMEBITS_MACHINE", raising=False)
    monkeypatch.setattr("samebits._diagnose.probe.trials.PAUSE", 0)
