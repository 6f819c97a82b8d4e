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
    from . import (sibling,  # (a comment)
        second)
    from ..outer.inner import name as other
    import first, \\
        continued.deep
    importlib.import_module("by_name")
    return "native.cu", "calls.log", unrelated
"""
USED = ["at_import.py", "lazy.py", "deeper.py", "by_name.py", "continued/deep.py"]
USED += [f"engine/{name}.py" for name in ("__init__", "outer/inner")]
USED += [f"engine/ops/{name}" for name in ("gemm.py", "sibling.py", "second.py", "native.cu")]
UNUSED = ["unrelated.py", "engine/ops/other.py", "engine/ops/calls.log", "shadowed/lazy.py"]


@mock.patch.dict(sys.modules)
def test_only_what_the_kernel_uses_counts(tmp_path, monkeypatch):
    sources = {"engine/ops/gemm.py": KERNEL, "lazy.py": "import deeper"}
    for name in USED + UNUSED:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(sources.get(name, f"# {name}"))
    monkeypatch.syspath_prepend(tmp_path / "shadowed")
    monkeypatch.syspath_prepend(tmp_path)
    modules = [import_module("engine.ops.gemm")]
    seen = {fingerprint.of_modules(modules, "")}
    for name in UNUSED + USED:
        with (tmp_path / name).open("a") as file:
            file.write("\n# edited")
        digest = fingerprint.of_modules(modules, "")
        assert (digest in seen) == (name in UNUSED), name
        seen.add(digest)


@mock.patch.dict(sys.modules)
def test_an_edit_is_seen_however_many_imports_away_it_is(tmp_path, monkeypatch):
    for link in range(400):
        (tmp_path / f"link{link}.py").write_text(f"def f(): import link{link + 1}")
    monkeypatch.syspath_prepend(tmp_path)
    modules = [import_module("link0")]
    before = fingerprint.of_modules(modules, "")
    (tmp_path / "link399.py").write_text("# edited")
    assert fingerprint.of_modules(modules, "") != before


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
