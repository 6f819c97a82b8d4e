"""Where a server is, and the credentials for it, kept apart so that they are never shown."""

import os
from base64 import b64encode
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import httpx

from samebits._core.errors import UsageError

KEY_VARIABLE = "OPENAI_API_KEY"
COMPLETIONS, CHAT, MODELS = "/completions", "/chat/completions", "/models"


@dataclass(frozen=True)
class ServerAddress:
    origin: httpx.URL  # scheme, host and port
    bases: tuple[str, ...]  # the paths under which the API may lie
    endpoints: tuple[str, ...]  # one, if the URL names it
    query: bytes = field(repr=False)
    authorization: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @property
    def host(self) -> str:
        return self.origin.netloc.decode()

    def shown(self, path: str = "") -> str:
        return f"{self.origin.scheme}://{self.host}{path}"

    def redacted(self, value: Any, shortest: int = 3) -> Any:
        """Text or JSON from the server, without the secrets of at least `shortest` characters."""
        if isinstance(value, list):
            return [self.redacted(item, shortest) for item in value]
        if isinstance(value, dict):
            return dict(self.redacted([list(item) for item in value.items()], shortest))
        if isinstance(value, str):
            for secret in self.secrets:
                value = value.replace(secret, "[redacted]") if len(secret) >= shortest else value
        return value


def parse_address(text: str) -> ServerAddress:
    """No message repeats the URL, since it may hold a password."""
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
    path = url.raw_path.partition(b"?")[0].decode().rstrip("/")
    named = next((end for end in (CHAT, COMPLETIONS, MODELS) if path.endswith(end)), "")
    base = path.removesuffix(named)

    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} holds a line break or a character that is not ASCII")
    login = b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
    values = [value for _, value in url.params.multi_items() if len(value) > 3]
    secrets = {key, login, url.password or url.username, *values} - {""}
    secrets |= {quote(secret, safe="") for secret in secrets}
    return ServerAddress(
        origin=httpx.URL(scheme=url.scheme, host=url.host, port=url.port),
        bases=(base,) if named or base.endswith("/v1") else (f"{base}/v1", base),
        endpoints=(named,) if named in (CHAT, COMPLETIONS) else (COMPLETIONS, CHAT),
        query=url.query,
        authorization=f"Basic {login}" if login else f"Bearer {key}" if key else None,
        secrets=tuple(sorted(secrets, key=len, reverse=True)),
    )
