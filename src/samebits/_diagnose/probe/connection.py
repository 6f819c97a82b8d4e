"""Sends JSON over HTTP, with a limit on every wait and on every reply's size."""

import asyncio
import json
import os
import re
import ssl
import time
from dataclasses import dataclass
from typing import Any

import httpx

from samebits._diagnose.probe.address import ServerAddress, public_path

_RETRIES = 5
_FIRST_WAIT = 0.5  # seconds, doubled each time, where the server names no wait
_BUSY = (429, 503)


class RequestError(Exception):
    """A request failed. Only `summary` may be stored, since `server_text` may name its files."""

    def __init__(self, summary: str, server_text: str = "", status: int | None = None) -> None:
        super().__init__(f"{summary}: {server_text}" if server_text else summary)
        self.summary, self.server_text, self.status = summary, server_text, status


class Declined(RequestError):
    """One request failed, but others may still work."""


class Unreachable(RequestError):
    """The server cannot be used, so the probe must stop."""


class StillBusy(Unreachable):
    """The server answered 429 or 503 for too long."""


@dataclass(frozen=True)
class Delivery:
    """Records when the successful attempt was in flight, and how many failed before it."""

    sent: float = 0
    received: float = 0
    retries: int = 0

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
            asked = response.headers.get("Retry-After", "")
            wait = float(asked) if re.fullmatch(r"\d+\.?\d*", asked) else _FIRST_WAIT * 2**retries
            waited += wait
            if retries == _RETRIES or waited > self.timeout:
                raise StillBusy(
                    f"{self.address.shown()}: still busy after {retries} retries, with waits of "
                    f"{waited:,.0f} s in all and a --timeout of {self.timeout:g} s "
                    f"({_status(response)})",
                    self._message(content),
                )
            await asyncio.sleep(wait)
            retries += 1
            self.retries += 1

    async def _attempt(
        self, path: str, body: dict[str, Any] | None, timeout: float
    ) -> tuple[httpx.Response, bytes]:
        query, server = self.address.query, self.address.shown()
        url = self.address.origin.copy_with(raw_path=path.encode() + (query and b"?" + query))
        method, sent = ("GET", None) if body is None else ("POST", json.dumps(body))
        content = bytearray()
        self.requests += 1
        try:
            async with asyncio.timeout(timeout), self.http.stream(method, url, content=sent) as got:
                async for piece in got.aiter_raw():
                    content += piece
                    if len(content) > self.limit_mib * 2**20:
                        raise Unreachable(f"{server}: a reply ran past {self.limit_mib} MiB")
        except TimeoutError:
            # The server may still be at work on it, so no later request would be alone.
            raise Unreachable(
                f"{server}: no whole reply within {timeout:.3g} s. If it is slow, raise --timeout"
            ) from None
        except httpx.ConnectError as error:
            raise Unreachable(f"cannot connect to {server}", self._root_cause(error)) from None
        except httpx.HTTPError as error:
            raise Declined("the connection broke", self._root_cause(error)) from None
        return got, bytes(content)

    def _json(self, response: httpx.Response, content: bytes) -> Any:
        status = response.status_code
        if status in (401, 403):  # the body often quotes part of the key
            raise Declined(f"{_status(response)}. {self.address.if_unauthorised}", status=status)
        if redirect := response.next_request:
            site = f"{redirect.url.scheme}://{redirect.url.netloc.decode()}"
            raise Declined(
                "a redirect, which is not followed, so that prompts and keys go nowhere else",
                f"probe {site}{public_path(redirect.url.path)} if you trust it",
                status,
            )
        if not response.is_success:
            raise Declined(_status(response), self._message(content), status)
        try:
            reply = json.loads(content)
        except (ValueError, RecursionError):
            raise Declined("the reply is not JSON", self._message(content)[:60]) from None
        if isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error"):
            raise Declined(f"an error with {_status(response)}", self._message(content), status)
        return reply

    def _message(self, content: bytes) -> str:
        """Find the message in the body of an error."""
        try:
            body = json.loads(content)
            for key in ("error", "detail", "message"):
                body = body.get(key) or body if isinstance(body, dict) else body
            return self.address.quotable(body)
        except (ValueError, RecursionError):
            return self.address.quotable(content.decode(errors="replace"))

    def _root_cause(self, error: BaseException) -> str:
        while deeper := error.__cause__ or error.__context__:
            error = deeper.exceptions[0] if isinstance(deeper, ExceptionGroup) else deeper
        if isinstance(error, ConnectionError) and error.errno:
            return os.strerror(error.errno).lower()
        return self.address.quotable(str(error)) or type(error).__name__


def _status(response: httpx.Response) -> str:
    status = response.status_code
    return f"HTTP {status} {httpx.codes.get_reason_phrase(status)}".strip()
