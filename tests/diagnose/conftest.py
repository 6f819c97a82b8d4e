import pytest

from diagnose_testing import Engine


@pytest.fixture(scope="session")
def bf16(tmp_path_factory):
    return Engine(tmp_path_factory.mktemp("bf16"), "llama", "bf16")


@pytest.fixture(scope="session")
def fp32(tmp_path_factory):
    return Engine(tmp_path_factory.mktemp("fp32"), "llama", "fp32")
