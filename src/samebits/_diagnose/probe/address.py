"""Parses a server's URL, finds its key, and keeps both out of what is shown or stored."""

import os
import re
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import httpx

from samebits._core.errors import UsageError

COMPLETIONS, CHAT, MODELS = "/completions", "/chat/completions", "/models"
OLLAMA_API = {COMPLETIONS: "/api/generate", CHAT: "/api/chat"}
_OPENAI, _OPENAI_KEY = httpx.URL("https://api.openai.com"), "OPENAI_API_KEY"
_STANDARD_END = re.compile(
    r"((/v1)?(/chat/completions|/completions|/models)?|/api/(generate|chat))$"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.:@-]+(?<!\.gguf)")


@dataclass(frozen=True)
class ServerAddress:
    origin: httpx.URL  # scheme, host and port
    bases: tuple[str, ...] = field(repr=False)  # the paths under which the API may lie
    endpoints: tuple[str, ...]  # one, if the URL names it
    query: bytes = field(repr=False)
    authorization: str | None = field(repr=False)
    if_unauthorised: str  # what to do about a 401
    secrets: tuple[str, ...] = field(repr=False)
    is_public: bool  # the URL has no password, query or private path, so a record may repeat it

    @property
    def host(self) -> str:
        return self.origin.netloc.decode()

    @property
    def root(self) -> str:
        """Return the path before /v1, under which an engine's own API lies."""
        return self.bases[-1].removesuffix("/v1")

    def shown(self, path: str = "") -> str:
        return f"{self.origin.scheme}://{self.host}{public_path(path)}"

    def redacted(self, value: Any, shortest: int = 3) -> Any:
        """Remove the secrets of at least `shortest` characters from a server's text or JSON."""
        if isinstance(value, list):
            return [self.redacted(item, shortest) for item in value]
        if isinstance(value, dict):
            return dict(self.redacted([list(item) for item in value.items()], shortest))
        if isinstance(value, str):
            for secret in self.secrets:
                value = value.replace(secret, "[redacted]") if len(secret) >= shortest else value
        return value

    def quotable(self, message: Any) -> str:
        """Shorten a server's message to one line without our secrets or the URL's path."""
        text = str(self.redacted(message))
        text = text.replace(self.root, "/...") if self.root else text
        return " ".join(text[:2000].split())[:200].rstrip(".")


def public_path(path: str) -> str:
    """Keep only the standard end of a URL's path, since a gateway may put a token before it."""
    standard = _STANDARD_END.search(path)
    assert standard
    return f"/...{standard[0]}" if standard.start() else standard[0]


def public_name(name: str) -> str:
    """Drop the folders from a name that a server gave. A model's id is often a path."""
    name = name.encode(errors="replace").decode()
    return name if _HUB_NAME.fullmatch(name) else re.split(r"[/\\]", name.rstrip("/\\"))[-1]


def parse_address(
    text: str, key_variable: str | None = None, key_option: str = "--api-key-env"
) -> ServerAddress:
    """Parse a URL and find its key. No message repeats the URL, since it may hold a password."""
    text = text.strip()
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        usable = url.scheme in ("http", "https") and url.host and 0 < (url.port or 1) < 2**16
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable or b"@" in url.raw_path or "@" in url.fragment:
        raise UsageError(
            "expected a URL such as http://localhost:8000. In a password, write / ? and # as "
            "%2F %3F and %23"
        )
    origin = httpx.URL(scheme=url.scheme, host=url.host, port=url.port)
    path = url.raw_path.partition(b"?")[0].decode().rstrip("/")
    endpoint = next((end for end in (CHAT, COMPLETIONS, MODELS) if path.endswith(end)), "")
    base = path.removesuffix(endpoint)

    variable = key_variable or (_OPENAI_KEY if origin == _OPENAI else None)
    key = os.environ.get(variable, "").strip() if variable else ""
    login = b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
    if key_variable is not None and not key:  # not repeated either: it may be the key itself
        raise UsageError(f"{key_option} takes the name of an environment variable that is set")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} holds a line break or a character that is not ASCII")
    if login and key_variable:
        raise UsageError(f"give a user and password in the URL or {key_option}, not both")
    authorization = None
    advice = f"No key was sent. Put it in an environment variable, and add {key_option} NAME"
    if login:
        authorization, advice = f"Basic {login}", "It does not take the URL's user and password"
    elif key:
        authorization, advice = f"Bearer {key}", f"It does not take the key in {variable}"
    in_query = [value for _, value in url.params.multi_items() if len(value) > 3]
    secrets = {key, login, url.password or url.username, *in_query} - {""}
    secrets |= {quote(secret, safe="") for secret in secrets}
    return ServerAddress(
        origin=origin,
        bases=(base,) if endpoint or base.endswith("/v1") else (f"{base}/v1", base),
        endpoints=(endpoint,) if endpoint in (CHAT, COMPLETIONS) else (COMPLETIONS, CHAT),
        query=url.query,
        authorization=authorization,
        if_unauthorised=advice,
        secrets=tuple(sorted(secrets, key=len, reverse=True)),
        is_public=not (login or url.query or url.fragment or base.removesuffix("/v1")),
    )
