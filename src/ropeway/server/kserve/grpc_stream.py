"""One `ModelStreamInfer` call: many requests in, their responses out."""

import asyncio
from collections import deque
from functools import partial
from typing import Any

import grpc

from ropeway.core.errors import RopewayError
from ropeway.sequences.config.messages import Message
from ropeway.sequences.model import Model
from ropeway.sequences.repository import Repository
from ropeway.sequences.request import Request, Response
from ropeway.sequences.response_order import ResponseOrder
from ropeway.server.kserve.grpc_codec import decode_request, encode_response, encode_stream_error
from ropeway.server.kserve.parameters import EMPTY_FINAL_RESPONSE

# A client that has left this many responses unread is not read from until it catches up.
_MAX_UNWRITTEN = 4096


class InferenceStream:
    """Responses keep the order of their requests, which clients that use no ids rely on.

    Two kinds stand outside that order: a decoupled model's, and a backlogged sequence's, which
    would otherwise stall the very sequences whose END it waits for.
    """

    def __init__(self, repository: Repository, context: Any) -> None:
        self._repository = repository
        self._context = context
        self._order = ResponseOrder()
        self._open: dict[int, tuple[Model, Request]] = {}
        self._unwritten: deque[bytes] = deque()
        self._can_write = asyncio.Event()
        self._can_read = asyncio.Event()

    async def serve(self) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._can_write.set())
        unwritten, write = self._unwritten, self._context.write
        try:
            while True:
                while unwritten:
                    await write(unwritten.popleft())
                self._can_read.set()
                if reader.done():
                    reader.result()
                    if not self._open:
                        return
                self._can_write.clear()
                await self._can_write.wait()
        finally:
            reader.cancel()
            for model, request in list(self._open.values()):
                model.cancel(request)

    async def _read(self) -> None:
        read = self._context.read
        while (message := await read()) is not grpc.aio.EOF:
            self._submit(message)
            if len(self._unwritten) > _MAX_UNWRITTEN:
                self._can_read.clear()
                await self._can_read.wait()

    def _submit(self, message: Message) -> None:
        group = None
        try:
            model = self._repository.find(message.model_name, message.model_version)
            request = decode_request(message)
            group = model, request.sequence_id
            self._repository.submit(model, request)
        except RopewayError as error:
            refuse = self._order.enlist(partial(self._write_error, message.id), group)
            refuse(Response(error=error))
            return
        self._open[request.key] = model, request
        if model.decoupled:
            wanted = message.parameters.get(EMPTY_FINAL_RESPONSE)
            request.respond = partial(self._write, request.key, bool(wanted and wanted.bool_param))
        else:
            request.respond = self._order.enlist(partial(self._write, request.key, True), group)
            request.on_backlog = partial(self._order.step_aside, group)

    def _write(self, key: int, even_if_empty: bool, response: Response) -> None:
        model, request = self._open.pop(key) if response.final else self._open[key]
        if response.error:
            self._unwritten.append(encode_stream_error(request.id, response))
        elif even_if_empty or response.outputs is not None:
            self._unwritten.append(encode_response(model, request.id, response, streamed=True))
        self._can_write.set()

    def _write_error(self, request_id: str, response: Response) -> None:
        self._unwritten.append(encode_stream_error(request_id, response))
        self._can_write.set()
