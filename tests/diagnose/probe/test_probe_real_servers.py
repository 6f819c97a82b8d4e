"""Real llama.cpp and Ollama servers on loopback: on the PATH, or in LLAMA_SERVER and OLLAMA."""

import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
from probing import probe_url
from tiny_gguf import write_tiny_gguf

from command_line import samebits

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny-bf16.gguf"
    write_tiny_gguf(path)
    return path


@pytest.fixture(autouse=True)
def _within_the_context(monkeypatch):
    monkeypatch.setattr("samebits._diagnose.probe.lengths.TEST_LENGTHS", (70, 600))


def _program(variable, name):
    program = shutil.which(os.environ.get(variable, name))
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    return program


def _free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def _serving(command, health, environment=None):
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not _ready(health):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Ollama's runner is a child


def _ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


@contextmanager
def llama_server(weights, *options):
    port = _free_port()
    command = [_program("LLAMA_SERVER", "llama-server"), "-m", weights, "-c", "4096", "-t", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--poll", "0", *options]
    with _serving(command, f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def ollama(weights, parallel):
    program, host, home = _program("OLLAMA", "ollama"), f"127.0.0.1:{_free_port()}", weights.parent
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host}
    environment |= {"OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    environment |= {"OLLAMA_NUM_PARALLEL": str(parallel)}
    (home / "Modelfile").write_text(f"FROM {weights}\nPARAMETER num_thread 1\n")
    with _serving([program, "serve"], f"http://{host}/api/version", environment):
        subprocess.run([program, "create", "tiny"], env=environment, cwd=home, check=True)
        yield f"http://{host}"


def probe(url, *options):
    return probe_url(url, "--tokens", 16, "--timeout", 300, *options, small=False)


def test_llama_cpps_slots_and_cache_change_the_bits_and_the_named_switches_cure_it(weights):
    with llama_server(weights, "-np", "4") as url:
        result = probe(url, "--require", "batch")
        chat = probe(f"{url}/v1/chat/completions")
    assert (result.ran.status, result.verdicts) == (1, ("same", "differs", "differs"))
    assert (result.record.kernel, result.record.server.refused) == ("llama.cpp", ())
    assert not any(check.declined for check in result.record.checks.values())
    assert "-np 1" in result.ran.words and "--no-cache-prompt" in result.ran.words
    assert (chat.verdicts, chat.record.server.evidence) == (result.verdicts, "logprobs")
    assert samebits(*result.advice, "--json").json["verdict"] == "rounding"

    # The server's own penalty would change the tokens, if the requests did not state theirs.
    with llama_server(weights, "-np", "1", "--no-cache-prompt", "--repeat-penalty", "5") as url:
        earlier = result.record.server.traces
        cured = probe(url, "--against", earlier, "--require", "rerun,batch,prefix,against")
    assert (cured.ran.status, cured.verdicts) == (0, ("same",) * 3)
    assert "never hit" in cured.record.checks["prefix"].reason


def test_a_server_with_the_wrong_rope_base_ends_in_a_fault(weights, monkeypatch):
    monkeypatch.setenv("KEY", "made-up-key")
    with (
        llama_server(weights, "-np", "1", "--api-key", "made-up-key") as url,
        llama_server(weights, "-np", "1", "--rope-freq-base", "1000") as other,
    ):
        assert "add --api-key-env NAME" in probe(url).message
        assert (
            "It has tiny-bf16.gguf" in probe(url, "--api-key-env", "KEY", "--model", "huge").message
        )
        options = "--against", other, "--weights", weights, "--dtype", "bf16"
        result = probe(url, "--api-key-env", "KEY", *options)
    assert (result.ran.status, result.record.checks["against"].verdict) == (1, "differs")
    assert "Fault" in result.ran.out


def test_a_healthy_ollama_is_no_fault_and_the_named_switch_cures_batch(weights):
    with ollama(weights, parallel=4) as url:
        result = probe(url, "--model", "tiny")
    assert (result.record.kernel, result.verdicts[:2]) == ("ollama", ("same", "differs"))
    assert "OLLAMA_NUM_PARALLEL=1" in result.ran.words and "vLLM" not in result.ran.words
    assert samebits(*result.advice, "--json").json["verdict"] == "rounding"

    with ollama(weights, parallel=1) as url:
        cured = probe(url, "--require", "rerun,batch", "--weights", weights, "--dtype", "bf16")
        through_v1 = probe_url(f"{url}/v1/chat/completions", "--require", "rerun,batch")
    assert (cured.ran.status, through_v1.ran.status) == (0, 0)
    assert not cured.record.checks["batch"].declined
    assert "its own repetition penalty" in through_v1.ran.words
