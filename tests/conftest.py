import os

import pytest
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="module")
def emulation():
    import samebits

    with samebits.emulate(os.environ.get("EMULATE", "h100")):
        yield


@pytest.fixture(autouse=True)
def idle_machine(monkeypatch):
    """Keep the other tests that are running from deciding whether a timing here has a ratio."""
    monkeypatch.setattr("samebits._core.busy.Watch.read", lambda _: (0.0, False))
    monkeypatch.setattr("samebits._core.cuda.used_by_others", lambda _: False)
