"""Suites, config.json files and results files, as people save them."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest

from samebits._bench.adapters.registry import kernel_names, registered
from samebits._core.errors import UsageError
from samebits._core.files import check_replaceable, write_files
from samebits._core.records.files import latest_run, open_results, read_records
from samebits._core.suites.ops import DECODER_OPS
from samebits._core.suites.presets import _DEFAULTS
from samebits._core.suites.shapes import resolve_shape
from samebits._core.suites.suite import Selection, list_cases, load_suite

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("stored")
SAVES = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


def cases(suite, gpu=False, **chosen):
    return list_cases(load_suite(str(suite)), Selection(**chosen), gpu, kernel_names)


def test_quick():
    found = {(case.op, case.kernel, case.dtype) for case in cases("quick")}
    kernels, dtypes = ("torch", "cpu"), dict.fromkeys(DECODER_OPS, ("fp32", "fp16", "bf16"))
    dtypes |= {"verify": ("fp32", "bf16"), "linear_attention": ("bf16",)}
    assert found == {(o, k, d) for o in dtypes for k in kernels for d in dtypes[o]}
    assert {case.kernel for case in cases("quick", gpu=True)} == {*kernels, "triton"}
    assert {case.shape.model.name for case in cases("quick", op=DECODER_OPS)} == {"smollm2-135m"}


@pytest.mark.parametrize("suite", ["full", "nightly"])
def test_every_kernel_and_dtype_is_in(suite):
    found = {(case.op, case.kernel, case.dtype) for case in cases(suite, gpu=True)}
    assert found == {(k.op, k.name, dtype) for k in registered() for dtype in k.dtypes}


@pytest.mark.parametrize("save", SAVES)
def test_a_stored_suite_opens(save, tmp_path):
    path = tmp_path / "my suite.toml"
    path.write_bytes(SAVES[save]((STORED / "suite.toml").read_text()))
    first, second, third = cases(path)
    assert first.id == "matmul/torch/bf16/llama-3-8b,k=4096,n=6144"
    assert second.id == "matmul/torch/bf16/k=5,n=3"
    assert third.id == "attention/portable/fp16/qwen2.5-0.5b,context=99,window=8"
    assert (third.checks, third.sweep.batch, third.sweep.reruns) == (("cache",), (1, 2), 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no case"),
        ("op = matmul", "line 1"),
        ('ops = "matmul"', "Did you mean 'op'"),
        ('[case]\nop = "matmul"', r"\[\[case\]\]"),
        ("op = []", "empty list"),
        ("op = 3", "must be a name"),
        ('op = "matmul"\nshape = { k = 1.5, n = 2 }', "whole number"),
        ('op = "matmul"\nshape = "width=4"', "matmul takes"),
        ('op = "matmul"\nsweep.batch = [0]', "batch"),
        ('op = "matmul"\nsweep.batches = [1]', "Did you mean 'batch'"),
        ("#" * 2**21, "limit of 1 MiB"),
        ("op = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("shape = " + "{a=" * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("a." * 100_000 + "a = 1", "nested too deeply"),
        ("sweep.reruns = " + "9" * 5000, "limit"),
        ("op = 0x" + "f" * 5000, "limit"),
        (f"op = {['matmul'] * 999}\nkernel = {['torch'] * 999}", "100,000 combinations"),
        ("[[case]]\n" * 100_000, "100,000 combinations"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_suite(text, cause, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        cases(tmp_path / "bad.toml")


@pytest.mark.parametrize("save", SAVES)
def test_a_config_gives_the_shapes(save, tmp_path):
    config = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_inner": None, "vocab_size": 99}
    (tmp_path / "config.json").write_bytes(SAVES[save](json.dumps(config, indent=1)))
    assert resolve_shape("matmul", tmp_path).sizes == {"k": 3072, "n": 768}
    sizes = resolve_shape("attention", f"{tmp_path}/config.json,context=50").sizes
    assert sizes == {"heads": 12, "kv_heads": 12, "head_dim": 64, "context": 50}


def config_at(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    return folder


SMALL = {"hidden_size": 512, "intermediate_size": 96, "num_attention_heads": 16, "vocab_size": 99}
LATENT = SMALL | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
EXPERTS = SMALL | {"moe_intermediate_size": 24}


@pytest.mark.parametrize(
    ("config", "heads", "kv_heads", "head_dim", "intermediate"),
    [
        ({"text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}, 8, 4, 256, 9216),
        ({"text_config": {"model_type": "llama"}}, 32, 32, 128, 11008),
        ({"llm_config": SMALL | {"model_type": "mistral"}}, 16, 8, 32, 96),
        (EXPERTS | {"decoder_sparse_step": 1, "mlp_only_layers": []}, 16, 16, 32, 24),
        (EXPERTS | {"mlp_only_layers": [0]}, 16, 16, 32, 96),
        (EXPERTS | {"first_k_dense_replace": 1}, 16, 16, 32, 96),
        (SMALL | {"model_type": "falcon", "num_kv_heads": 16}, 16, 1, 32, 96),
        (
            SMALL | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8},
            *(16, 8, 32, 96),
        ),
        (
            SMALL | {"multi_query_attention": True, "multi_query_group_num": 2, "kv_channels": 64},
            *(16, 2, 64, 96),
        ),
        (
            {"d_model": 512, "n_heads": 16, "vocab_size": 99}
            | {"attn_config": {"kv_n_heads": 4}, "ffn_config": {"ffn_hidden_size": 80}},
            *(16, 4, 32, 80),
        ),
        (SMALL | {"intermediate_size": [64, 64]}, 16, 16, 32, 64),
        (LATENT | {"v_head_dim": 192}, 16, 16, 192, 96),
    ],
)
def test_each_familys_config(config, heads, kv_heads, head_dim, intermediate, tmp_path):
    sizes = resolve_shape("verify", f"{config_at(tmp_path / 'lr=0.1,b', config)},context=50").sizes
    keys = "heads", "kv_heads", "head_dim", "intermediate", "context"
    assert [sizes[key] for key in keys] == [heads, kv_heads, head_dim, intermediate, 50]


def test_heads_of_two_sizes_are_refused_only_where_they_matter(tmp_path):
    config_at(tmp_path, LATENT | {"v_head_dim": 128})
    for op, more in (("attention", ""), ("verify", ""), ("matmul", ",layer=qkv")):
        with pytest.raises(UsageError, match="192 for queries and keys and of 128 for values"):
            resolve_shape(op, f"{tmp_path}{more}")
    assert resolve_shape("attention", f"{tmp_path},head_dim=192")["head_dim"] == 192
    assert resolve_shape("matmul", f"{tmp_path},layer=out").sizes == {"k": 16 * 128, "n": 512}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"hidden_size":' + "[" * 100_000, "not valid JSON"),
        ('{"hidden_size":' + "9" * 5000 + "}", "not valid JSON"),
        (SMALL | {"hidden_size": 10**400}, "hidden_size must be one positive whole number"),
        (SMALL | {"intermediate_size": [1, 2]}, "intermediate_size must be one"),
        ({"text_config": {"model_type": ["new"], "hidden_size": 8}}, "default that samebits"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_config(config, cause, tmp_path):
    with pytest.raises(UsageError, match=cause) as refusal:
        resolve_shape("matmul", config_at(tmp_path, config))
    assert len(str(refusal.value)) < 500


@pytest.mark.slow
def test_the_families_defaults_are_those_of_transformers(tmp_path):
    from transformers import AutoConfig

    for family in (name for name, sizes in _DEFAULTS.items() if "hidden_size" in sizes):
        whole = config_at(tmp_path / "whole", AutoConfig.for_model(family).to_dict())
        bare = config_at(tmp_path / "bare", {"model_type": family})
        assert resolve_shape("verify", bare) == resolve_shape("verify", whole)


def without_gaps(stored, read):
    """Whether all that was stored was read. A later release may add fields."""
    if isinstance(stored, dict):
        part = read.get if isinstance(read, dict) else lambda key: getattr(read, key)
        return all(without_gaps(value, part(key)) for key, value in stored.items())
    if isinstance(stored, list):
        return all(without_gaps(*pair) for pair in zip(stored, read, strict=True))
    return stored == read


@pytest.mark.parametrize("save", SAVES)
def test_stored_records_open_whole(save, tmp_path):
    text = (STORED / "format-1.jsonl").read_text()
    (tmp_path / "out.jsonl").write_bytes(SAVES[save](text))
    read = list(read_records(tmp_path / "out.jsonl", pytest.fail))
    assert without_gaps([json.loads(line) for line in text.splitlines()], read)


def test_the_reference_results_open():
    files = list((ROOT / "results").glob("*.jsonl"))
    assert files
    assert all(latest_run(read_records(path, pytest.fail)) for path in files)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda line: line[:50] + "\n", "line 2: not a samebits record"),
        (lambda line: line.replace('"format":1', '"format":2'), "line 2: .* upgrade samebits"),
        (lambda line: line.replace('"status"', '"state"'), "line 2: .*status"),
        (lambda line: line[:-2] + ',"x":' + "[" * 10**5 + "\n", "line 2: .*nested too deeply"),
    ],
)
def test_damage_is_refused_with_its_line(damage, cause, tmp_path):
    line = (STORED / "format-1.jsonl").read_text().splitlines(keepends=True)[0]
    (tmp_path / "out.jsonl").write_text(line + damage(line) + line)
    with pytest.raises(UsageError, match=cause):
        list(read_records(tmp_path / "out.jsonl", pytest.fail))


@pytest.mark.parametrize("joint", [b"\r", b""])
def test_records_without_line_breaks_are_not_taken_for_half_written(joint, tmp_path):
    joined = joint.join((STORED / "format-1.jsonl").read_bytes().splitlines())
    (tmp_path / "out.jsonl").write_bytes(joined)
    with pytest.raises(UsageError, match=r"line 1: not a samebits record on one .* line"):
        open_results(tmp_path / "out.jsonl", pytest.fail)
    assert (tmp_path / "out.jsonl").read_bytes() == joined


def test_a_record_cut_anywhere_is_half_written(tmp_path):
    line = (STORED / "format-1.jsonl").read_bytes().splitlines(keepends=True)[0]
    for cut in range(1, len(line) - 1, 7):
        warnings, path = [], tmp_path / f"{cut}.jsonl"  # ext4 syncs a file that is written over
        path.write_bytes(line + line[:cut])
        assert len(open_results(path, warnings.append)) == len(warnings) == 1
        assert path.read_bytes() == line


def test_a_failed_write_leaves_every_old_file(tmp_path):
    page = tmp_path / "page"
    write_files([(page, b"old")])
    with pytest.raises(UsageError, match=r"cannot write .*below"):
        write_files([(page, b"new"), (page / "below", b"")])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"page": b"old"}
    (tmp_path / "link").symlink_to(page)
    write_files([(tmp_path / "link", b"new")])
    assert page.read_bytes() == b"new"


@pytest.mark.parametrize(
    ("content", "allowed"),
    [(b"", True), (b"run,time\n1,2", True), (b"my run,time", False), (b"\xff\x00", False)],
)
def test_only_an_empty_file_or_our_own_may_be_replaced(tmp_path, content, allowed):
    (tmp_path / "file").write_bytes(content)
    (tmp_path / "link").symlink_to("file")
    for name in ("file", "link"):
        with nullcontext() if allowed else pytest.raises(UsageError, match="left as it is"):
            check_replaceable(tmp_path / name, "an export", "run,time")
    for name, cause in (("", "is a folder"), ("file/below/new", "is not a folder")):
        with pytest.raises(UsageError, match=cause):
            check_replaceable(tmp_path / name, "an export", "run,time")
