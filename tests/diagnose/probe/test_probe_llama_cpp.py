"""A real llama.cpp server on loopback: `llama-server` on the PATH, or the one in LLAMA_SERVER."""

import os
import shutil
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
    path = tmp_path_factory.mktemp("llama") / "tiny.gguf"
    write_tiny_gguf(path)
    return path


@contextmanager
def llama_server(weights, *options):
    program = shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs llama-server")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [program, "-m", weights, "--host", "127.0.0.1", "--port", str(port), "-c", "4096"]
    with subprocess.Popen([*command, "-t", "1", "--poll", "0", *options]) as process:
        try:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 120
            while not _ready(url):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
            yield url
        finally:
            process.kill()


def _ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False).is_success


def probe(url, *options):
    return probe_url(url, "--tokens", 16, *options, small=False)


def test_slots_and_the_prompt_cache_change_the_bits_and_the_named_switches_cure_it(weights):
    with llama_server(weights, "-np", "4") as url:
        found = probe(url, "--require", "batch")
        chat = probe(f"{url}/v1/chat/completions")
    assert (found.ran.status, found.verdicts) == (1, ("same", "differs", "differs"))
    assert (found.record.kernel, found.record.server.refused) == ("llama.cpp", ())
    assert not any(result.declined for result in found.record.checks.values())
    assert "-np 1" in found.ran.words and "--no-cache-prompt" in found.ran.words
    assert (chat.verdicts, chat.record.server.evidence) == (found.verdicts, "logprobs")

    # The server's own penalty would change the tokens, if the requests did not state theirs.
    with llama_server(weights, "-np", "1", "--no-cache-prompt", "--repeat-penalty", "5") as url:
        cured = probe(url, "--require", "rerun,batch,prefix")
    assert (cured.ran.status, cured.verdicts) == (0, ("same",) * 3)
    assert "never hit" in cured.record.checks["prefix"].reason
    across = samebits("diagnose", found.trace("alone"), cured.trace("batch"), "--json")
    assert across.json["verdict"] == "identical"


def test_a_key_and_a_model_name_are_checked(weights, monkeypatch):
    with llama_server(weights, "--api-key", "made-up-key") as url:
        assert "add --api-key-env NAME" in probe(url).message
        monkeypatch.setenv("OPENAI_API_KEY", "made-up-key")
        assert "It has tiny.gguf" in probe(url, "--model", "huge").message
        assert probe_url(url, "--api-key-env", "OPENAI_API_KEY").record.checks["rerun"].compared
