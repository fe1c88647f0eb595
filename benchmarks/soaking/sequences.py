"""Clients of the tensor model, over Triton's HTTP, gRPC calls and gRPC streams."""

import asyncio
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from itertools import count
from random import Random
from typing import Any, NamedTuple

import aiohttp
import grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from .record import Ledger

_SLOTS = 4  # as in models/total/config.pbtxt
_STEPS = 5
_PAUSE_S = 0.2
SEQUENCES_PER_S_AT_CAPACITY = _SLOTS / ((_STEPS - 1) * _PAUSE_S)


class Step(NamedTuple):
    sequence_id: int
    number: int
    value: int

    @property
    def parameters(self) -> dict[str, Any]:
        flags = {"sequence_start": self.number == 0, "sequence_end": self.number == _STEPS - 1}
        return {"sequence_id": self.sequence_id, **flags}


Send = Callable[[Step], Awaitable[int | str]]
"""Gives the sum, or the error's message."""


class SequenceClients:
    def __init__(
        self, session: aiohttp.ClientSession, channel: grpc.aio.Channel, key: str, ledger: Ledger
    ) -> None:
        self._session = session
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        self._headers = (("authorization", f"Bearer {key}"),)
        self._ledger = ledger
        self._ids = count(1)

    async def visit(self, random: Random) -> None:
        """One sequence. Some give up waiting for a slot, and some fall silent before their end."""
        sequence_id, expected, tally = next(self._ids), 0, self._ledger.tensor
        patience_s = random.uniform(0.5, 4) if random.random() < 0.1 else None
        step_count = random.randrange(1, _STEPS) if random.random() < 0.05 else _STEPS
        async with random.choice((self._http, self._calls, self._stream))() as send:
            for number in range(step_count):
                await asyncio.sleep(_PAUSE_S if number else 0)
                step = Step(sequence_id, number, random.randrange(1000))
                expected += step.value
                tally["sent"] += 1
                try:
                    async with asyncio.timeout(None if number else patience_s):
                        answer = await send(step)
                except TimeoutError:
                    tally["left"] += 1
                    return
                if number == 0 and "Exceeds maximum queue size" in str(answer):
                    tally["rejected"] += 1
                    return
                if answer != expected:
                    raise ValueError(f"Step {number} of a sequence gave {answer!r}, not its sum")
                tally["answered"] += 1

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[Send]:
        async def send(step: Step) -> int | str:
            tensor = {"name": "X", "shape": [1, 1], "datatype": "INT32", "data": [step.value]}
            body = {"inputs": [tensor], "parameters": step.parameters}
            path = "/v2/models/total/infer"
            async with self._session.post(path, json=body, headers=self._headers) as response:
                answer = await response.json()
            return answer.get("error") or answer["outputs"][0]["data"][0]

        yield send

    @asynccontextmanager
    async def _calls(self) -> AsyncIterator[Send]:
        async def send(step: Step) -> int | str:
            try:
                return _sum_in(await self._stub.ModelInfer(message(step), metadata=self._headers))
            except grpc.aio.AioRpcError as error:
                return str(error.details())

        yield send

    @asynccontextmanager
    async def _stream(self) -> AsyncIterator[Send]:
        call = self._stub.ModelStreamInfer(metadata=self._headers)

        async def send(step: Step) -> int | str:
            await call.write(message(step))
            answer = await call.read()
            return answer.error_message or _sum_in(answer.infer_response)

        try:
            yield send
        finally:
            call.cancel()


def message(step: Step) -> Any:
    request = service_pb2.ModelInferRequest(
        model_name="total",
        inputs=[{"name": "X", "datatype": "INT32", "shape": [1, 1]}],
        raw_input_contents=[struct.pack("<i", step.value)],
    )
    for name, value in step.parameters.items():
        field = "bool_param" if isinstance(value, bool) else "int64_param"
        setattr(request.parameters[name], field, value)
    return request


def _sum_in(response: Any) -> int:
    return int.from_bytes(response.raw_output_contents[0], "little", signed=True)
