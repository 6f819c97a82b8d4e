"""Runs a probe on one or two servers, and keeps its answers if it is stopped early."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

from samebits._core.errors import UsageError
from samebits._core.files import is_chat
from samebits._core.records.cause import Cause, Kind
from samebits._diagnose.probe.address import ServerAddress
from samebits._diagnose.probe.answer import Answer
from samebits._diagnose.probe.client import Client, connect
from samebits._diagnose.probe.connection import Connection, RequestError, Unreachable
from samebits._diagnose.probe.trials import Observed, Prober, most_requests
from samebits._diagnose.probe.workload import ProbePlan


@dataclass
class Probe:
    """Holds what to probe and, after `run`, what was measured."""

    address: ServerAddress
    model: str | None
    plan: ProbePlan
    timeout: float
    second: ServerAddress | None = None  # another server to compare with
    earlier: list[Answer] = field(default_factory=list)  # or an earlier probe's answers
    # What `run` leaves:
    clients: list[Client] = field(default_factory=list)  # this server's, then the other's
    seen: Observed = field(default_factory=Observed)
    theirs: Observed = field(default_factory=Observed)
    stopped: Cause | None = None

    @property
    def errors(self) -> list[RequestError]:
        return [error for errors in self.seen.failures.values() for error in errors]

    def repeat(self, earlier: list[Answer], prompts_given: bool, tokens_given: bool) -> None:
        """Compare with an earlier probe, whose prompts and number of tokens replace the plan's."""
        prompts, tokens = [answer.prompt for answer in earlier], earlier[0].tokens_asked
        # Text that went to a chat endpoint was saved as its last message.
        same = len(prompts) == len(self.plan.prompts) and all(
            given == saved or (is_chat(saved) and given in (saved[-1].get("content"), saved[1:]))
            for given, saved in zip(self.plan.prompts, prompts, strict=True)
        )
        if (prompts_given and not same) or (tokens_given and tokens != self.plan.tokens):
            raise UsageError("the earlier probe had other --prompts or --tokens. Leave them out")
        self.earlier, self.plan = earlier, replace(self.plan, prompts=prompts, tokens=tokens)

    def run(
        self,
        time_limit: float | None,
        on_start: Callable[[Client, int], None],
        on_check: Callable[[str], None],
    ) -> None:
        """Probe until done, or until the time limit, a signal or the server ends it."""

        async def talk_until_stopped() -> None:
            loop = asyncio.get_running_loop()
            task = loop.create_task(self._talk(on_start, on_check))

            def stop(cause: Cause) -> None:
                if task.cancel():
                    self.stopped = cause

            if time_limit:
                loop.call_later(time_limit, stop, Cause(kind=Kind.TIME_LIMIT, limit=time_limit))
            for number in (signal.SIGTERM, signal.SIGINT):
                cause = Cause(kind=Kind.KILLED, detail=number.name, amount=int(number))
                with suppress(NotImplementedError):  # Windows has no such handlers
                    loop.add_signal_handler(number, stop, cause)
            await task

        try:
            asyncio.run(talk_until_stopped())
        except asyncio.CancelledError:
            return
        except Unreachable as error:
            self.stopped = Cause(kind=Kind.DECLINED, detail=error.summary)
            self.seen.failures["stop"].append(error)
        if not self.seen.trials["rerun"]:
            raise UsageError(str(self.errors[-1]))

    async def _talk(
        self, on_start: Callable[[Client, int], None], on_check: Callable[[str], None]
    ) -> None:
        plan = self.plan
        # A token with five alternatives takes under 1 KiB, and a reply may list its prompt's ids.
        size = 4096 * plan.tokens + 8 * max(len(str(prompt)) for prompt in plan.prompts)
        async with AsyncExitStack() as stack:

            async def reach(address: ServerAddress, model: str | None, chat: bool | None) -> Client:
                connection = Connection(address, self.timeout, limit_mib=4 + size // 2**20)
                await stack.enter_async_context(connection.http)
                is_second = address is self.second
                return await connect(connection, model, plan.prompts, chat, any_name=is_second)

            # Both sides must be sent the same prompts in the same form.
            other: Prober | list[Answer] = self.earlier
            chat = is_chat(plan.prompts[0]) if self.earlier else None
            client = await reach(self.address, self.model, chat)
            if self.earlier:
                client = replace(client, states_system=False)
            elif self.second:
                second = await reach(self.second, client.model, client.is_chat)
                system = client.states_system or second.states_system
                client, second = (replace(side, states_system=system) for side in (client, second))
                other = Prober(second, plan, self.theirs)
                self.clients.append(second)
                on_start(second, second.connection.requests + len(plan.prompts) * (plan.reruns + 2))
            self.clients.insert(0, client)
            on_start(client, client.connection.requests + most_requests(plan, client))
            await Prober(client, plan, self.seen).observe(other, on_check)
