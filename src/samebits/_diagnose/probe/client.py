"""Finds out how to talk to a server: its endpoint, its model, and the fields that it takes."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from secrets import token_hex
from typing import Any

from msgspec import Struct, ValidationError, convert

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids
from samebits._diagnose.probe import engines
from samebits._diagnose.probe.address import CHAT, COMPLETIONS, MODELS, OLLAMA_API, public_name
from samebits._diagnose.probe.answer import Answer, read_answer
from samebits._diagnose.probe.connection import Connection, Declined
from samebits._diagnose.probe.engines import OLLAMA, OTHER, ServerEngine, Weights, find_weights
from samebits._diagnose.probe.workload import Request, uncached
from samebits._hf.prompts import Prompt

_TOP = 5  # the most that OpenAI's completions give
_NO_ENDPOINT = (404, 405)
_SHORTEST_KEY = 9  # a shorter one, such as "anything", could be a word that the model wrote
# The fields of a reply that a trace keeps. The rest may name the server's files.
_KEPT = {"choices", "usage", "prompt_token_ids", "response", "message", "thinking", "logprobs"}
_KEPT |= {"done", "done_reason", "prompt_eval_count", "eval_count"}
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


class _ListedModel(Struct):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None


@dataclass(frozen=True)
class Client:
    """Sends requests to one endpoint, with the parameters that it is known to take."""

    connection: Connection
    path: str
    model: str | None
    engine: ServerEngine
    weights: Weights
    unlisted: bool  # the server answers to a model that it does not list
    # Ollama's templates lack the default system message of the model's own, so one is stated.
    states_system: bool
    # These are negotiated:
    parameters: dict[str, Any] = field(default_factory=lambda: {"temperature": 0.0})
    cache_switch: str | None = None
    length_field: str = "max_tokens"
    refused: tuple[str, ...] = ()

    @property
    def url(self) -> str:
        return self.connection.address.shown(self.path)

    @property
    def is_chat(self) -> bool:
        return self.path.endswith((CHAT, OLLAMA_API[CHAT]))

    @property
    def is_native(self) -> bool:
        """Tell whether this is Ollama's own API, which obeys penalties and can skip templates."""
        return self.path.endswith(tuple(OLLAMA_API.values()))

    async def ask(self, request: Request, queued: float = 0) -> Answer:
        body: dict[str, Any] = {"model": self.model} if self.model else {}
        body |= self._prompt(request.prompt) | self._settings(request)
        reply, delivery = await self.connection.send(self.path, body, queued)
        if self.connection.address.secrets:
            reply = self.connection.address.redacted(reply, _SHORTEST_KEY)
        answer = read_answer(body, reply, delivery)
        model = {"model": public_name(self.model)} if self.model else {}
        kept = {key: value for key, value in reply.items() if key in _KEPT} | model
        if answer.version:
            kept["system_fingerprint"] = public_name(str(answer.version))[:200]
        if self.weights.quantisation:
            kept["quantization_level"] = self.weights.quantisation
        return replace(answer, request=body | model, reply=kept)

    def _prompt(self, prompt: Any) -> dict[str, Any]:
        if not self.is_chat:
            return {"prompt": prompt, "raw": True} if self.is_native else {"prompt": prompt}
        messages = prompt if is_chat(prompt) else [{"role": "user", "content": prompt}]
        if self.states_system and messages[0]["role"] != "system":
            messages = [_SYSTEM, *messages]
        return {"messages": messages}

    def _settings(self, request: Request) -> dict[str, Any]:
        """Return a request's settings. It may change or drop only those that the server takes."""
        stated = {key: request.settings.get(key, value) for key, value in self.parameters.items()}
        stated = {key: value for key, value in stated.items() if value is not None}
        if self.is_native:
            outer = {key: stated.pop(key) for key in ("logprobs", "top_logprobs") if key in stated}
            return outer | {"stream": False, "options": {"num_predict": request.tokens} | stated}
        if self.cache_switch and not request.use_cache:
            # A new salt shares no block with another request. llama.cpp takes cache_prompt=false.
            stated[self.cache_switch] = self.cache_switch == "cache_salt" and token_hex(16)
        return {self.length_field: request.tokens} | stated


async def connect(
    connection: Connection,
    model: str | None,
    prompts: list[Prompt],
    chat: bool | None = None,
    *,
    any_name: bool = False,
    engine: ServerEngine | None = None,
) -> Client:
    """Return a client for the first endpoint that gives logprobs, or else that answers.

    `chat` says whether prompts must go through a chat template, if that is settled. With
    `any_name`, a server that has one model may call it something other than `model`.
    """
    address = connection.address
    endpoints = _endpoints(address.endpoints, prompts, chat)
    bases, listed = await _list_models(connection)
    names = [name for entry in listed for name in (entry.id, *(entry.aliases or ()))]
    if len(listed) == 1 and (any_name or not model):
        model = listed[0].id
    elif listed and not model:
        raise UsageError(f"choose a model with --model: {_some([entry.id for entry in listed])}")
    engine = engine or engines.BY_OWNER.get(listed[0].owned_by or "" if listed else "", OTHER)
    unlisted = None
    # A model may be base:adapter, and Ollama lists a bare name with its tag.
    if model and names and not {model, model.partition(":")[0], f"{model}:latest"} & set(names):
        unlisted = f"{address.shown()} does not list the model {model!r}. It has {_some(names)}"
        if engine is not OTHER:  # llama.cpp and SGLang would answer with another model
            raise UsageError(unlisted)

    paths = [base + endpoint for base in bases for endpoint in endpoints]
    if engine is OLLAMA and len(address.endpoints) > 1:
        paths.insert(0, address.root + OLLAMA_API[endpoints[0]])
    weights = await find_weights(connection, engine, model)
    plain = Client(connection, "", model, engine, weights, bool(unlisted), engine is OLLAMA)
    without_logprobs: list[Client] = []
    failures: dict[str, Declined] = {}
    for path in paths:
        trial = Request(uncached(prompts[0]), 2)
        try:
            client, answer = await _negotiate(replace(plain, path=path), trial)
        except Declined as error:
            failures[address.shown(path)] = error
            continue
        if answer.version == "fp_ollama" and engine is not OLLAMA:
            return await connect(connection, model, prompts, chat, engine=OLLAMA)
        if answer.logprobs or not answer.text:
            return client
        without_logprobs.append(client)
    if without_logprobs:
        return without_logprobs[0]
    raise UsageError(_why_none_works(failures, model, unlisted))


def _why_none_works(failures: dict[str, Declined], model: str | None, unlisted: str | None) -> str:
    """Give each distinct error once, leaving out those that only say that a path is not there."""
    blames_model = {url for url, error in failures.items() if "model" in error.server_text.lower()}
    if unlisted and blames_model:
        return unlisted
    messages: dict[str, str] = {}
    for url, error in failures.items():
        if error.status not in _NO_ENDPOINT or url in blames_model:
            messages.setdefault(str(error), f"{url}: {error}")
    if not messages:
        return f"there is no endpoint at {' or '.join(failures)}"
    advice = ". It may need --model" if blames_model and not model else ""
    return "; ".join(messages.values()) + advice


def _endpoints(offered: tuple[str, ...], prompts: list[Prompt], chat: bool | None) -> list[str]:
    unfit = {
        COMPLETIONS: chat or any(map(is_chat, prompts)),
        CHAT: chat is False or any(map(is_token_ids, prompts)),
    }
    if endpoints := [endpoint for endpoint in offered if not unfit[endpoint]]:
        return endpoints
    raise UsageError(
        f"no one endpoint takes these prompts: messages need {CHAT}, token ids need {COMPLETIONS}, "
        "and both sides of --against need the same one"
    )


async def _list_models(connection: Connection) -> tuple[tuple[str, ...], list[_ListedModel]]:
    """Return the API's base path and its models. A server need not list them, or let us see."""
    for base in connection.address.bases:
        with suppress(Declined, ValidationError, KeyError, TypeError):
            listing, _ = await connection.send(base + MODELS)
            return (base,), convert(listing["data"], list[_ListedModel])
    return connection.address.bases, []


def _some(names: list[str]) -> str:
    return ", ".join(name[:100] for name in names[:10]) + (", and more" if names[10:] else "")


async def _negotiate(plain: Client, request: Request) -> tuple[Client, Answer]:
    """Find the parameters that an endpoint takes, and return its client with one answer.

    Servers word their refusals in too many ways to parse, so after one each field is tried alone.
    """
    switch = plain.engine.cache_switch
    wanted = engines.STANDARD | (engines.OLLAMA_OPTIONS if plain.is_native else plain.engine.extras)
    as_flag = plain.is_chat or plain.is_native
    wanted |= {"logprobs": True, "top_logprobs": _TOP} if as_flag else {"logprobs": _TOP}
    client = replace(plain, parameters=plain.parameters | wanted, cache_switch=switch)
    try:
        return client, await client.ask(request)
    except Declined as error:
        if error.status not in (200, 400, 422, 500, 501):
            raise
    try:
        client, answer = plain, await plain.ask(request)
    except Declined as error:
        if "max_completion_tokens" not in error.server_text:
            raise
        client = replace(plain, length_field="max_completion_tokens")
        answer = await client.ask(request)

    # A server that refuses five logprobs may still give one.
    offers = [*wanted.items(), *((name, 1) for name in wanted if wanted[name] == _TOP)]
    for name, value in offers:
        if name not in client.parameters:
            wider = replace(client, parameters=client.parameters | {name: value})
            with suppress(Declined):
                client, answer = wider, await wider.ask(request)
    if switch:
        wider = replace(client, cache_switch=switch)
        with suppress(Declined):
            client, answer = wider, await wider.ask(request)
    taken = {*client.parameters, client.cache_switch, None}
    refused = tuple(str(name) for name in (*wanted, switch) if name not in taken)
    return replace(client, refused=refused), answer
