"""What a probe leaves for the other commands."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from probing import WORK, probe, probe_url

from command_line import samebits
from stand_in_server import StandIn, by_batch, by_prefix

pytestmark = pytest.mark.usefixtures("_short_prompts")


def test_the_gate_and_the_dashboard_track_a_server():
    with StandIn(owner="vllm", seconds=WORK) as server:
        nights = [probe_url(server.url, out=f"nights/{n}.jsonl").record for n in (1, 2)]
        server.flaws = (by_batch,)
        probe_url(server.url, out="nights/3.jsonl")
    assert nights[0].case == "server/vllm/served/tiny,prompts=2,tokens=4,concurrency=4"
    assert nights[0].machine == server.url.removeprefix("http://")
    assert nights[0].input_digest == nights[1].input_digest
    assert nights[0].output_digest == nights[1].output_digest is not None
    assert samebits("compare", "nights/1.jsonl", "nights/2.jsonl").status == 0
    worse = samebits("compare", "nights/2.jsonl", "nights/3.jsonl")
    assert worse.status == 1
    assert "batch went from same to differs" in worse.words
    assert samebits("report", *Path("nights").glob("*.jsonl"), "--out", "site").status == 0
    assert "among others" in samebits("show", "nights/3.jsonl").words


def test_the_suggested_command_runs_and_its_traces_hold_the_difference():
    result = probe(flaws=(by_prefix,))
    assert result.advice[1:3] == [str(result.trace("cold")), str(result.trace("cached"))]
    judged = samebits(*result.advice, "--json")
    assert (judged.status, judged.json["verdict"]) == (3, "inconclusive")


@pytest.mark.parametrize(
    ("file_type", "here", "options", "level"),
    [
        ("f16", True, ["--model", "hush42-f16.gguf", "--dtype", "fp16"], None),
        ("Q4_K_M", True, ["--model", "hush42-Q4_K_M.gguf", "--dtype", "bf16"], "Q4_K_M"),
        ("Q8_0", False, [], "Q8_0"),
        ("final", True, [], None),
    ],
)
def test_the_servers_gguf_file_is_suggested_only_if_it_is_here_and_typed(
    file_type, here, options, level
):
    properties = 200, {"model_path": f"hush42-{file_type}.gguf"}
    if here:
        Path(properties[1]["model_path"]).touch()
    result = probe(owner="llamacpp", intercept=lambda call: call.path == "/props" and properties)
    assert result.advice[2:] == ["--greedy", *options]
    saved = result.trace("alone").read_text()
    assert json.loads(saved.splitlines()[0])["response"].get("quantization_level") == level
    assert "hush42" not in saved + Path("results.jsonl").read_text()


def test_a_probe_imports_neither_torch_nor_transformers():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with StandIn() as server:
        command = [sys.executable, "-X", "importtime", "-m", "samebits", "probe", server.url]
        Path("prompt.txt").write_text("Once upon a time there was a king")
        command += ["--prompts", "prompt.txt", "--tokens", "2", "--concurrency", "2"]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert "httpx" in imported
    assert not imported & {"torch", "transformers"}
    assert len(list(Path("samebits-results").glob("*.jsonl"))) == 1
