"""Sends the clients in: as many as keep the batch full, or faster than they can be served."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from random import Random
from typing import Any

import aiohttp
import grpc

from .generation import GenerationClients, small_buffer_socket
from .malformed import MalformedClients
from .record import Ledger, Sample
from .sequences import SEQUENCES_PER_S_AT_CAPACITY, SequenceClients
from .server import MAX_IN_FLIGHT, Server

HUNG_AFTER_S = 180
_CALM_CLIENTS = MAX_IN_FLIGHT + 6  # Some are always asleep in a slow read.
_SAMPLE_EVERY_S = 2
_PROBES_PER_S = 0.1
_MALFORMED_SHARE = 0.2


class Load:
    def __init__(
        self,
        server: Server,
        ledger: Ledger,
        seed: int,
        sessions: list[aiohttp.ClientSession],
        channel: grpc.aio.Channel,
    ) -> None:
        session, slow_session = sessions
        self._server, self._ledger = server, ledger
        self._random = Random(seed)
        self._generation = GenerationClients(session, slow_session, server.keys, ledger)
        self._sequences = SequenceClients(session, channel, server.keys[0], ledger)
        self._malformed = MalformedClients(session, channel, server, ledger)

    async def at_capacity(self, seconds: float) -> list[Sample]:
        """The batch and the slots are full, and no request is preempted by another's priority."""
        await self._guarded(self._generation.probe())
        end_s = time.monotonic() + seconds

        async def calm_client() -> None:
            while time.monotonic() < end_s:
                await self._guarded(self._generation.visit(self._own_random(), is_calm=True))

        async with asyncio.TaskGroup() as tasks:
            for _ in range(_CALM_CLIENTS):
                tasks.create_task(calm_client())
            self._arrive(tasks, self._sequences.visit, SEQUENCES_PER_S_AT_CAPACITY, end_s)
            return await self._watch(end_s)

    async def overload(self, seconds: float, requests_per_s: float, factor: float) -> list[Sample]:
        """Clients come at random times, at `factor` times capacity, whatever the server does."""
        end_s = time.monotonic() + seconds
        rates: list[tuple[Callable[[Random], Awaitable[None]], float]] = [
            (self._generation.visit, factor * requests_per_s),
            (self._sequences.visit, factor * SEQUENCES_PER_S_AT_CAPACITY),
            (self._malformed.visit, factor * requests_per_s * _MALFORMED_SHARE),
            (lambda _: self._generation.probe(), _PROBES_PER_S),
        ]
        async with asyncio.TaskGroup() as tasks:
            for visit, per_s in rates:
                self._arrive(tasks, visit, per_s, end_s)
            return await self._watch(end_s)

    def _arrive(
        self,
        tasks: asyncio.TaskGroup,
        visit: Callable[[Random], Awaitable[None]],
        per_s: float,
        end_s: float,
    ) -> None:
        async def arrivals(random: Random) -> None:
            due_s = time.monotonic()
            while (due_s := due_s + random.expovariate(per_s)) < end_s:
                await asyncio.sleep(due_s - time.monotonic())
                tasks.create_task(self._guarded(visit(Random(random.random()))))

        tasks.create_task(arrivals(self._own_random()))

    async def _watch(self, end_s: float) -> list[Sample]:
        samples = [await self._server.sample()]
        while (left_s := end_s - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, _SAMPLE_EVERY_S))
            samples.append(await self._server.sample())
        return samples

    async def _guarded(self, visit: Awaitable[None]) -> None:
        try:
            async with asyncio.timeout(HUNG_AFTER_S):
                await visit
        except Exception as error:
            self._ledger.surprises[f"{type(error).__name__}: {error}"[:300]] += 1

    def _own_random(self) -> Random:
        return Random(self._random.random())


@asynccontextmanager
async def connected(server: Server, ledger: Ledger, seed: int) -> AsyncIterator[Load]:
    def session(read_buffer_bytes: int, **connection: Any) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            server.url,
            connector=aiohttp.TCPConnector(limit=0, **connection),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=read_buffer_bytes,
        )

    async with AsyncExitStack() as stack:
        sessions = [session(1 << 16), session(1 << 9, socket_factory=small_buffer_socket)]
        for each in sessions:
            await stack.enter_async_context(each)
        channel = grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)])
        yield Load(server, ledger, seed, sessions, await stack.enter_async_context(channel))
