"""Finding out how to talk to a server: its endpoint, its model, and the fields that it takes."""

from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any

from msgspec import Struct, ValidationError, convert

from samebits._core.errors import UsageError
from samebits._core.files import is_chat, is_token_ids
from samebits._diagnose.probe.address import CHAT, COMPLETIONS, MODELS, ServerAddress, public_path
from samebits._diagnose.probe.answer import Answer, read_answer
from samebits._diagnose.probe.connection import Connection, Declined
from samebits._diagnose.probe.engines import ENGINES, OTHER, STANDARD, ServerEngine
from samebits._diagnose.probe.workload import unseen
from samebits._hf.prompts import Prompt

_TOP = 5  # the most that OpenAI's completions give
_NO_ENDPOINT = (404, 405)


class _ListedModel(Struct):
    id: str
    owned_by: str | None = None
    aliases: list[str] | None = None


class _ModelList(Struct):
    data: list[_ListedModel]


@dataclass(frozen=True)
class Dialect:
    path: str
    model: str | None
    engine: ServerEngine
    parameters: dict[str, Any]
    cache_switch: str | None = None
    length_field: str = "max_tokens"
    refused: tuple[str, ...] = ()
    unlisted: bool = False  # the server answers to a model that it does not list

    def body(self, prompt: Prompt, tokens: int, use_cache: bool = False) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model} if self.model else {}
        if not self.path.endswith(CHAT):
            body["prompt"] = prompt
        else:
            body["messages"] = prompt if is_chat(prompt) else [{"role": "user", "content": prompt}]
        if self.cache_switch and not use_cache:
            body[self.cache_switch] = token_hex(16) if self.cache_switch == "cache_salt" else False
        return body | {self.length_field: tokens} | self.parameters


async def ask(connection: Connection, path: str, body: dict[str, Any], queued: float = 0) -> Answer:
    return read_answer(body, *await connection.send(path, body, queued))


async def learn_dialect(
    connection: Connection, model: str | None, prompts: list[Prompt]
) -> Dialect:
    """The first endpoint that gives logprobs, or else that answers."""
    address = connection.address
    endpoints = _endpoints(address.endpoints, prompts)
    bases, listed = await _list_models(connection)
    names = [name for one in listed for name in (one.id, *(one.aliases or ()))]
    model = model or _only_model(listed)
    engine = ENGINES.get(next((one.owned_by or "" for one in listed), ""), OTHER)
    unknown = None
    if model and names and not {model, model.partition(":")[0]} & set(names):  # base:adapter
        unknown = f"{address.shown()} does not list the model {model!r}. It has {_some(names)}"
        if engine is not OTHER:  # two of them would answer all the same, with another model
            raise UsageError(unknown)

    working: list[Dialect] = []
    failures: dict[str, Declined] = {}
    for path in (base + endpoint for base in bases for endpoint in endpoints):
        try:
            plain = Dialect(path, model, engine, {"temperature": 0.0}, unlisted=bool(unknown))
            dialect, answer = await _negotiate(connection, plain, unseen(prompts[0]))
        except Declined as error:
            failures[path] = error
            continue
        if answer.logprobs or not answer.text:
            return dialect
        working.append(dialect)
    if working:
        return working[0]
    if unknown and any("model" in str(error).lower() for error in failures.values()):
        raise UsageError(unknown)
    raise UsageError(_why_none_works(address, failures, model))


def _why_none_works(
    address: ServerAddress, failures: dict[str, Declined], model: str | None
) -> str:
    """Each distinct error once, leaving out those that only say that a path is not there."""
    telling = {
        str(error): path
        for path, error in reversed(failures.items())
        if error.status not in _NO_ENDPOINT or "model" in str(error).lower()
    }
    if not telling:
        return f"{address.shown()} has no endpoint at {' or '.join(map(public_path, failures))}"
    said = "; ".join(f"{address.shown(path)}: {error}" for error, path in reversed(telling.items()))
    return said + ". It may need --model" * (not model and "model" in said.lower())


def _endpoints(offered: tuple[str, ...], prompts: list[Prompt]) -> list[str]:
    unfit = {COMPLETIONS: any(map(is_chat, prompts)), CHAT: any(map(is_token_ids, prompts))}
    if endpoints := [endpoint for endpoint in offered if not unfit[endpoint]]:
        return endpoints
    raise UsageError(
        f"no one endpoint takes these prompts: messages need {CHAT}, and token ids {COMPLETIONS}"
    )


async def _list_models(connection: Connection) -> tuple[tuple[str, ...], list[_ListedModel]]:
    """A server need not list its models, and a key need not be allowed to see them."""
    for base in connection.address.bases:
        try:
            return (base,), convert((await connection.send(base + MODELS))[0], _ModelList).data
        except (Declined, ValidationError):
            continue
    return connection.address.bases, []


def _only_model(listed: list[_ListedModel]) -> str | None:
    if len(listed) > 1:
        raise UsageError(f"choose a model with --model: {_some([one.id for one in listed])}")
    return listed[0].id if listed else None


def _some(names: list[str]) -> str:
    return ", ".join(name[:100] for name in names[:10]) + (", and more" if names[10:] else "")


async def _negotiate(
    connection: Connection, plain: Dialect, prompt: Prompt
) -> tuple[Dialect, Answer]:
    """Errors name a refused field in too many ways, so if one is refused each is tried in turn."""

    async def attempt(dialect: Dialect) -> Answer:
        return await ask(connection, dialect.path, dialect.body(prompt, 2))

    chat, engine = plain.path.endswith(CHAT), plain.engine
    wanted = STANDARD | engine.extras
    wanted |= {"logprobs": True, "top_logprobs": _TOP} if chat else {"logprobs": _TOP}
    full = replace(plain, parameters=plain.parameters | wanted, cache_switch=engine.cache_switch)
    try:
        return full, await attempt(full)
    except Declined as error:
        if error.status not in (200, 400, 422, 500, 501):
            raise
    try:
        dialect, answer = plain, await attempt(plain)
    except Declined as error:
        if "max_completion_tokens" not in str(error):
            raise
        dialect = replace(plain, length_field="max_completion_tokens")
        answer = await attempt(dialect)

    async def accept(**changes: Any) -> bool:
        nonlocal dialect, answer
        wider = replace(dialect, **changes)
        try:
            dialect, answer = wider, await attempt(wider)
        except Declined:
            return False
        return True

    refused = []
    for name, value in wanted.items():
        for offer in (_TOP, 1) if value == _TOP else (value,):
            if await accept(parameters=dialect.parameters | {name: offer}):
                break
        else:
            refused.append(name)
    if engine.cache_switch and not await accept(cache_switch=engine.cache_switch):
        refused.append(engine.cache_switch)
    return replace(dialect, refused=tuple(refused)), answer
