"""JSON over HTTP, with a bound on every wait and on every reply's size."""

import asyncio
import json
import os
import re
import ssl
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from samebits._diagnose.probe.address import ServerAddress, public_path

_RETRIES = 5
_FIRST_WAIT = 0.5  # seconds, doubled each time, where the server names no wait
_LOCATION = re.compile(r"([^/?#]*//[^/?#]*)?([^?#]*)")
_BUSY = (429, 503)
_SHORTEST_KEY = 9  # a shorter one, such as "anything", could be a word that the model wrote


class Declined(Exception):
    """One request came to nothing, and others may still work."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Unreachable(Exception):
    """There is no use in sending more."""

    def __init__(self, address: ServerAddress, message: str) -> None:
        super().__init__(f"{address.shown()}: {message}")


class StillBusy(Unreachable):
    """The server answered 429 or 503 for too long."""


@dataclass(frozen=True)
class Delivery:
    """When the attempt that succeeded was in flight."""

    sent: float
    received: float
    retries: int

    @property
    def seconds(self) -> float:
        return self.received - self.sent


class Connection:
    def __init__(self, address: ServerAddress, timeout: float, limit_mib: int) -> None:
        self.address, self.timeout, self.limit_mib = address, timeout, limit_mib
        self.requests = self.retries = 0
        headers = {"Accept-Encoding": "identity", "Content-Type": "application/json"}
        headers["Cache-Control"] = "no-cache, no-store"  # a gateway may keep whole replies
        if address.authorization:
            headers["Authorization"] = address.authorization
        tls = address.origin.scheme == "https"
        self.http = httpx.AsyncClient(
            headers=headers,
            timeout=None,  # httpx's are for each read, so a reply that trickles would never end
            # An idle connection holds one of llama.cpp's threads, and may be closed as it is used.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=tls,  # a proxy could read the key in plain HTTP
            verify=tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),  # certificates are slow to load
        )

    async def send(
        self, path: str, body: dict[str, Any] | None = None, queued: float = 0
    ) -> tuple[Any, Delivery]:
        """POST `body`, or GET. `queued` is how long other requests may hold this one up."""
        retries, waited = 0, 0.0
        while True:
            sent = time.monotonic()
            response, content = await self._attempt(path, body, self.timeout + queued)
            if response.status_code not in _BUSY:
                delivery = Delivery(sent, time.monotonic(), retries)
                return self._json(response, content), delivery
            wait = _retry_after(response, _FIRST_WAIT * 2**retries)
            waited += wait
            if retries == _RETRIES:
                raise StillBusy(
                    self.address,
                    f"still busy after {_RETRIES} retries: {self._error(response, content)}",
                )
            if waited > self.timeout:
                raise StillBusy(
                    self.address,
                    f"asked to wait {waited:,.0f} s, which is past the --timeout of "
                    f"{self.timeout:g} s: {self._error(response, content)}",
                )
            await asyncio.sleep(wait)
            retries += 1
            self.retries += 1

    async def _attempt(
        self, path: str, body: dict[str, Any] | None, timeout: float
    ) -> tuple[httpx.Response, bytes]:
        query = self.address.query
        url = self.address.origin.copy_with(raw_path=path.encode() + (query and b"?" + query))
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        content = bytearray()
        self.requests += 1
        try:
            async with asyncio.timeout(timeout), self.http.stream(method, url, content=sent) as got:
                async for piece in got.aiter_raw():
                    content += piece
                    if len(content) > self.limit_mib * 2**20:
                        raise Unreachable(
                            self.address, f"a reply ran past the limit of {self.limit_mib} MiB"
                        )
        except TimeoutError:
            # The server may still be at work on it, so no later request would be alone.
            raise Unreachable(
                self.address,
                f"no whole reply within {timeout:.3g} s. For a slow server, raise --timeout",
            ) from None
        except httpx.ConnectError as error:
            raise Unreachable(
                self.address,
                f"cannot connect ({self._cause(error)}). Check that the server runs, and the URL",
            ) from None
        except httpx.HTTPError as error:
            raise Declined(f"the connection broke ({self._cause(error)})") from None
        return got, bytes(content)

    def _json(self, response: httpx.Response, content: bytes) -> Any:
        status = response.status_code
        if status in (401, 403):  # the body often quotes part of the key
            raise Declined(f"{_status(response)}. {self.address.if_unauthorised}", status)
        if response.has_redirect_location:
            site, path = _LOCATION.match(response.headers["Location"]).groups("")  # type: ignore[union-attr]
            target = self.address.quotable(re.sub("//.*@", "//", site)) + public_path(path)
            raise Declined(
                f"a redirect to {target}, which is not followed, so that prompts and keys go "
                "nowhere else. Probe that URL if you trust it",
                status,
            )
        if not response.is_success:
            raise Declined(self._error(response, content), status)
        try:
            value = self.address.redacted(json.loads(content), _SHORTEST_KEY)
        except (ValueError, RecursionError):
            start = self.address.quotable(content.decode(errors="replace"))[:60]
            raise Declined(f"the reply is not JSON, and starts {start!r}") from None
        if isinstance(value, dict) and (value.get("error") or value.get("object") == "error"):
            raise Declined(self._error(response, content), status)
        return value

    def _error(self, response: httpx.Response, content: bytes) -> str:
        try:
            said = json.loads(content)
            for key in ("error", "detail", "message"):
                said = said.get(key) or said if isinstance(said, dict) else said
            said = self.address.redacted(said)  # before anything is escaped
        except (ValueError, RecursionError):
            said = content.decode(errors="replace")
        return f"{_status(response)}: {self.address.quotable(str(said))}".removesuffix(": ")

    def _cause(self, error: BaseException) -> str:
        while deeper := error.__cause__ or error.__context__:
            error = deeper.exceptions[0] if isinstance(deeper, ExceptionGroup) else deeper
        if isinstance(error, ConnectionError) and error.errno:
            return os.strerror(error.errno).lower()
        return self.address.quotable(str(error)) or type(error).__name__


def _status(response: httpx.Response) -> str:
    return (
        f"HTTP {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}".strip()
    )


def _retry_after(response: httpx.Response, otherwise: float) -> float:
    """The header holds seconds or a date."""
    text = response.headers.get("Retry-After", "")
    try:
        if text.replace(".", "", 1).isdecimal():
            return float(text)
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    except (ValueError, OverflowError):
        return otherwise
