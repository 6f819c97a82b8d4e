"""An OpenAI-compatible server on loopback, whose flaws and manners are set by each test."""

import json
import random
import re
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


@dataclass
class Call:
    """One request, as a flaw sees it."""

    number: int
    path: str
    headers: Any
    body: dict | None
    beside: list["Call"] = field(default_factory=list)  # the requests that ran at the same time
    joined: bool = False  # it arrived while another ran
    cached: int = 0

    @property
    def crowded(self):
        return bool(self.beside)

    @property
    def prompt(self):
        return self.body and json.dumps(self.body.get("prompt") or self.body["messages"])

    @cached_property
    def tokens(self):
        """A token is an id, or up to five characters of a word."""
        turns = (f"<{turn['role']}> {turn['content']}" for turn in self.body.get("messages", ()))
        prompt = self.body.get("prompt") or "".join(turns)
        return re.findall(r"\s*\S{1,5}", prompt) if isinstance(prompt, str) else prompt

    @property
    def full(self):
        """Not one of the short requests that learn the server's fields or warm its cache."""
        return bool(self.body) and self.body.get("max_tokens", 0) > 2


def by_batch(call):
    return 1e-3 * call.crowded


def by_prefix(call):
    return 1e-2 * bool(call.cached)


def by_one_token_prefill(call):
    """As on vLLM's CPU build, where a prompt of 129 tokens drifts and one of 130 does not."""
    return 0.166 * (call.cached > 0 and len(call.tokens) - call.cached == 1)


def by_rerun(call):
    return 1e-6 * random.Random(call.number).random()


@dataclass
class StandIn:
    flaws: tuple[Callable, ...] = ()  # each gives what to take from every logprob
    owner: str = "someone"
    models: tuple[str, ...] | None = ("tiny",)
    base: str = "/v1"
    endpoints: tuple[str, ...] = ("/completions", "/chat/completions")
    logprobs: bool = True
    capacity: int = 1000  # prompts in the cache
    block: int = 1  # tokens; the cache holds only whole blocks
    least_hit: int = 8  # tokens, so that random starts do not meet by chance
    context: int = 165  # the longest prompt, in tokens
    fingerprint: str | None = None
    reports_cache: bool = True
    obeys_cache_switch: bool = True
    serial: bool = False
    seconds: float = 0.0  # of work on a request
    reply_id: Callable = lambda call: f"cmpl-{call.number}"
    intercept: Callable = lambda call: None  # may give (status, content[, headers]) instead
    edit: Callable = lambda call, choice: None
    calls: list[Call] = field(default_factory=list)

    def __enter__(self):
        self.lock, self.turn = threading.Lock(), threading.Lock()
        self.running, self.cache = [], []
        self.http = _Listener(("127.0.0.1", 0), _Handler)
        self.http.stand_in = self
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.http.shutdown()
        self.http.server_close()

    def respond(self, path, headers, body):
        with self.lock:
            call = Call(len(self.calls), path, headers, body)
            self.calls.append(call)
        route = path.partition("?")[0]
        if instead := self.intercept(call):
            return instead
        if route == f"{self.base}/models" and self.models:
            return 200, {"data": [{"id": name, "owned_by": self.owner} for name in self.models]}
        if route not in [self.base + endpoint for endpoint in self.endpoints]:
            return 404, {"detail": "Not Found"}
        if self.models and body.get("model") not in self.models:
            return 404, {"error": {"message": f"The model `{body.get('model')}` does not exist."}}
        if len(call.tokens) > self.context:
            return 400, {"error": {"message": "The prompt is longer than the context."}}
        with self.turn if self.serial else nullcontext():
            self._work(call)
        return 200, self._reply(call)

    def _work(self, call):
        body = call.body
        key = call.tokens, self.obeys_cache_switch and body.get("cache_salt")
        with self.lock:
            call.joined, call.beside = bool(self.running), list(self.running)
            for other in self.running:
                other.beside.append(call)
            self.running.append(call)
            if body.get("cache_prompt", True) or not self.obeys_cache_switch:
                held = (tokens for tokens, salt in self.cache if salt == key[1])
                # As in real engines, the last token is always computed.
                hit = max((_shared(tokens, call.tokens[:-1]) for tokens in held), default=0)
                call.cached = hit - hit % self.block if hit >= self.least_hit else 0
            self.cache = [key, *(other for other in self.cache if other != key)][: self.capacity]
        time.sleep(self.seconds * (call.full or self.serial or len(call.tokens) > 50))
        with self.lock:
            self.running.remove(call)

    def _reply(self, call):
        body, draw = call.body, random.Random(call.prompt)
        shift = sum(flaw(call) for flaw in self.flaws)
        steps = [
            {f" w{token}": -1 - rank - draw.random() - shift for rank, token in enumerate(tokens)}
            for _ in range(body.get("max_tokens") or body["max_completion_tokens"])
            for tokens in [draw.sample(range(100), 3)]
        ]
        tokens = [next(iter(step)) for step in steps]
        if "messages" in body:
            choice = {"message": {"role": "assistant", "content": "".join(tokens)}}
            ranked = [[{"token": t, "logprob": v} for t, v in step.items()] for step in steps]
            logprobs = {"content": [step[0] | {"top_logprobs": step} for step in ranked]}
        else:
            choice = {"text": "".join(tokens)}
            chosen = [step[token] for token, step in zip(tokens, steps, strict=True)]
            logprobs = {"tokens": tokens, "token_logprobs": chosen, "top_logprobs": steps}
        choice["logprobs"] = logprobs if self.logprobs and body.get("logprobs") else None
        if call.full:
            self.edit(call, choice)
        length = len(choice["text"].split() if "text" in choice else tokens)
        usage = {"prompt_tokens": len(call.tokens), "completion_tokens": length}
        if self.reports_cache and (call.cached or self.owner != "vllm"):
            usage["prompt_tokens_details"] = {"cached_tokens": call.cached}
        reply = {"id": self.reply_id(call), "choices": [choice], "usage": usage}
        return reply | {"system_fingerprint": self.fingerprint}


def _shared(a, b):
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


class _Listener(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(sent) if sent else None
        status, content, *headers = self.server.stand_in.respond(self.path, self.headers, body)
        if isinstance(content, dict | list):
            content = json.dumps(content)
        with suppress(OSError):  # the client may have given up
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            for piece in [content] if isinstance(content, str) else content:
                self.wfile.write(piece.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass
