"""Requests that must be refused, each with the status that names its fault."""

import asyncio
from contextlib import suppress
from random import Random
from urllib.parse import urlsplit

import aiohttp
import grpc

from .record import Ledger
from .sequences import Step, message
from .server import Server

_INFER = "/v2/models/total/infer"
_MISSHAPEN = b'{"inputs": [{"name": "X", "datatype": "INT32", "shape": [9], "data": [1]}]}'
_BAD_BODIES = (
    ("/v1/completions", b'{"prompt": "cut off', 400),
    ("/v1/completions", b'{"prompt": [-1]}', 400),
    ("/v1/completions", b'{"prompt": "a", "temperature": "warm"}', 400),
    ("/v1/completions", b'{"prompt": "a", "model": "none"}', 404),
    ("/v1/completions", b'{"prompt": [%b1]}' % (b"1," * 9000), 400),
    ("/v1/chat/completions", b'{"messages": [{"role": "user"}], "n": 100000}', 400),
    ("/v1/chat/completions", b"[" * 5000, 400),
    ("/v1/messages", b"\xff\xfe", 400),
    ("/v1/nothing", b"{}", 404),
    (_INFER, b'{"inputs": 7}', 400),
    (_INFER, _MISSHAPEN, 400),
)
_CUT_OFF = b"POST /v1/completions HTTP/1.1\r\nx-api-key: %b\r\ncontent-length: 99\r\n\r\n{"


class MalformedClients:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        channel: grpc.aio.Channel,
        server: Server,
        ledger: Ledger,
    ) -> None:
        self._session, self._server, self._ledger = session, server, ledger
        self._infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    async def visit(self, random: Random) -> None:
        kinds = (self._bad_body, self._bad_key, self._bad_message, self._bad_framing)
        self._ledger.malformed["sent"] += 1
        ending = await random.choices(kinds, (6, 1, 2, 1))[0](random)
        self._ledger.malformed[ending] += 1

    async def _bad_body(self, random: Random) -> str:
        return await self._post(*random.choice(_BAD_BODIES), self._server.keys[0])

    async def _bad_key(self, random: Random) -> str:
        return await self._post(random.choice(_BAD_BODIES)[0], b"{}", 401, "wrong")

    async def _post(self, path: str, body: bytes, status: int, key: str) -> str:
        headers = {"x-api-key": key, "content-type": "application/json"}
        async with self._session.post(path, data=body, headers=headers) as response:
            if response.status != status or "error" not in await response.json():
                raise ValueError(f"{path} gave {response.status}, not {status}, for {body[:60]!r}")
        return "refused by the model" if body is _MISSHAPEN else "refused"

    async def _bad_message(self, random: Random) -> str:
        never_started = message(Step(2**40, 1, 0)).SerializeToString()
        metadata = (("authorization", f"Bearer {self._server.keys[0]}"),)
        data = random.choice((never_started, b"\xff" * 9))
        try:
            await self._infer(data, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL):
                return "refused by the model" if data is never_started else "refused"
            raise
        raise ValueError("A malformed gRPC message was answered")

    async def _bad_framing(self, random: Random) -> str:
        """Noise on either port, or half a body. The server must close the connection."""
        address, data = random.choice(
            (
                (self._server.url, random.randbytes(64)),
                (f"//{self._server.grpc_address}", random.randbytes(64)),
                (self._server.url, _CUT_OFF % self._server.keys[0].encode()),
            )
        )
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(address).port)
        try:
            writer.write(data)
            writer.write_eof()
            with suppress(ConnectionResetError):
                await reader.read()
        finally:
            writer.close()
        return "dropped"
