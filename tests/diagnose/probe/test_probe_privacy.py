"""Keys go only where the user sends them, and private paths stay out of what is stored."""

import json
import re
from pathlib import Path

import pytest
from probing import probe, probe_url

from command_line import samebits
from samebits._diagnose.probe.address import parse_address, public_name
from stand_in_server import StandIn, by_prefix

pytestmark = pytest.mark.usefixtures("_short_prompts")
KEY = "sk-made/up+0123456789"
NAMED = "--api-key-env", "OPENAI_API_KEY"


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://api.openai.com", True),
        ("HTTPS://API.OpenAI.com:443/v1/chat/completions", True),
        ("api.openai.com", False),
        ("http://api.openai.com:443", False),
        ("https://api.openai.com:8443", False),
        ("https://api.openai.com.example", False),
        ("https://api.openai.com@other.example", False),
        ("https://other.example/api.openai.com", False),
        ("https://localhost:8000", False),
    ],
)
def test_openais_key_is_for_its_own_host_over_https(url, sent, monkeypatch):
    """These URLs are only parsed."""
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert (parse_address(url).authorization == f"Bearer {KEY}") == sent


def test_a_key_is_not_sent_unasked_and_a_401_says_how(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    result = probe(intercept=lambda _: (401, ""))
    assert "add --api-key-env NAME" in result.message
    assert {call.headers["Authorization"] for call in result.server.calls} == {None}


def test_a_refused_key_is_not_taken_for_a_wrong_model(monkeypatch):
    monkeypatch.setenv("MODEL_KEY", KEY)
    result = probe("--api-key-env", "MODEL_KEY", intercept=lambda _: (401, ""))
    assert result.message.endswith("It does not take the key in MODEL_KEY")


@pytest.mark.parametrize("name", [KEY, ""])
def test_a_key_given_in_place_of_its_variable_is_refused_and_not_repeated(name):
    result = probe("--api-key-env", name)
    assert "takes the name of an environment variable" in result.message
    assert KEY not in result.ran.err and not result.server.calls


@pytest.mark.parametrize(
    ("model", "public"),
    [
        ("org/model-7B", "org/model-7B"),
        ("smol:latest", "smol:latest"),
        ("/srv/ana/model/", "model"),
        ("../model", "model"),
        ("ana/model.Q4_K_M.gguf", "model.Q4_K_M.gguf"),
        ("runs/ana/final", "final"),
        ("C:\\Users\\ana\\model.gguf", "model.gguf"),
    ],
)
def test_a_model_id_loses_its_folders(model, public):
    assert public_name(model) == public


@pytest.mark.parametrize("status", [500, 429])
def test_neither_the_urls_path_nor_the_servers_folders_are_stored(status):
    model = "/srv/hush42-ana/tiny"

    def intercept(call):
        """It fails once with 500, and for good with 429."""
        said = {"error": f"{call.path} failed in 'C:\\Users\\Ana hush42\\run.py' with {model}"}
        failing = call.number == 30 or (status == 429 and call.number > 30)
        return failing and (status, said, {"Retry-After": "0"})

    manners = {"base": "/tok-hush42/v1", "models": (model,), "fingerprint": "/opt/hush42/b1"}
    manners |= {"intercept": intercept, "flaws": (by_prefix,)}
    result = probe("--model", model, url="{}/tok-hush42/v1", **manners)
    assert samebits("report", "results.jsonl", "--out", "site").status == 0
    assert "/.../v1/completions failed in" in result.ran.err
    assert result.record.model == "tiny"
    assert "hush42" not in result.ran.out + _stored()


def _stored():
    return "".join(path.read_text() for path in Path().rglob("*") if path.is_file())


def _everything(result):
    return result.ran.out + result.ran.err + _stored()


@pytest.mark.parametrize("status", [401, 400, 200, 429])
def test_a_key_that_an_error_echoes_is_not_printed(status, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\r\n")
    said = json.dumps({"error": {"message": f"{'x' * 190} {KEY}"}}).replace("/", "\\/")
    result = probe(*NAMED, intercept=lambda _: (status, said, {"Retry-After": "0"}))
    assert str(status) in result.message
    assert result.server.calls[0].headers["Authorization"] == f"Bearer {KEY}"
    assert KEY[:5] not in _everything(result)


def test_a_key_that_replies_echo_is_not_stored(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    result = probe(
        *NAMED,
        edit=lambda call, choice: choice.update(debug=call.headers["Authorization"]),
        intercept=lambda call: call.number == 20 and (500, str(call.headers)),
    )
    assert "Bearer [redacted]" in result.trace("alone").read_text()
    assert KEY not in _everything(result)


def test_credentials_in_the_url_are_sent_but_not_kept():
    result = probe(
        url="http://ana:p%40ssword1@{host}/v1?key=query-secret",
        intercept=lambda call: call.number == 20 and (500, f"{call.path} {call.headers}"),
        flaws=(by_prefix,),
    )
    call = result.server.calls[-1]
    assert call.path == "/v1/completions?key=query-secret"
    assert call.headers["Authorization"] == "Basic YW5hOnBAc3N3b3JkMQ=="
    assert not re.search("ssword1|query-secret|YW5h", _everything(result))


@pytest.mark.parametrize("second", [False, True])
def test_neither_a_redirect_nor_a_proxy_gets_the_key(second, monkeypatch):
    def redirect(call):
        return 307, "", {"Location": f"{elsewhere.url}/hush42{call.path}?key=hush42"}

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with StandIn() as elsewhere, StandIn(intercept=redirect) as moved:
        monkeypatch.setenv("http_proxy", elsewhere.url)
        monkeypatch.setenv("no_proxy", "")
        against = "--against", moved.url, "--against-key-env", "OPENAI_API_KEY"
        result = probe(*against) if second else probe_url(moved.url, *NAMED)
    assert f"probe {elsewhere.url}/.../v1/completions if you trust it" in result.message
    assert "hush42" not in result.message and not elsewhere.calls


def test_nothing_private_of_the_other_server_is_stored(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    manners = {"base": "/hush42/v1", "models": ("/srv/hush42/other",), "flaws": (lambda _: 0.5,)}
    with StandIn(**manners) as other:
        url = other.url.replace("//", "//ana:hush42-word@")
        result = probe("--against", f"{url}/hush42/v1?key=hush42-key")
    assert result.record.checks["against"].verdict == "differs"
    assert "hush42" not in _everything(result)
    assert {call.headers["Authorization"] for call in result.server.calls} == {None}
    assert not any(KEY in str(call.headers) for call in other.calls)
