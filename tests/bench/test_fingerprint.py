"""Which edits change the digest of a kernel's code."""

import sys
from importlib import import_module
from unittest import mock

from msgspec.structs import replace

from samebits._bench.harness import fingerprint
from samebits._core.records.environment import describe_env, pick_device

KERNEL = """
import importlib, at_import
def kernel():
    import lazy
    from . import sibling
    importlib.import_module("by_name")
    return "native.cu", "calls.log", unrelated
"""
USED = ["at_import.py", "lazy.py", "deeper.py", "by_name.py"]
USED += ["engine/__init__.py", "engine/gemm.py", "engine/sibling.py", "engine/native.cu"]
UNUSED = ["unrelated.py", "engine/other.py", "engine/calls.log"]


@mock.patch.dict(sys.modules)
def test_only_what_the_kernel_uses_counts(tmp_path, monkeypatch):
    (tmp_path / "engine").mkdir()
    sources = {"engine/gemm.py": KERNEL, "lazy.py": "import deeper"}
    for name in USED + UNUSED:
        (tmp_path / name).write_text(sources.get(name, f"# {name}"))
    monkeypatch.syspath_prepend(tmp_path)
    modules = [import_module("engine.gemm")]
    seen = {fingerprint.of_modules(modules, "")}
    for name in UNUSED + USED:
        with (tmp_path / name).open("a") as file:
            file.write("\n# edited")
        digest = fingerprint.of_modules(modules, "")
        assert (digest in seen) == (name in UNUSED), name
        seen.add(digest)


def test_the_harness_and_what_is_installed_count(tmp_path, monkeypatch):
    env = describe_env(pick_device("cpu"))
    monkeypatch.setattr(fingerprint, "_OURS", [tmp_path])
    monkeypatch.syspath_prepend(tmp_path)
    seen = [fingerprint.of_harness(env)]
    assert fingerprint.of_harness(replace(env, time="later", commit="other")) == seen[0]
    seen += [fingerprint.of_harness(replace(env, torch="9"))]
    seen += [fingerprint.of_harness(replace(env, flags={"tuning_table": "new"}))]
    for name in ("checks.py", "flash_attn-3.dist-info"):
        (tmp_path / name).touch()
        seen += [fingerprint.of_harness(env)]
    assert len(set(seen)) == 5
