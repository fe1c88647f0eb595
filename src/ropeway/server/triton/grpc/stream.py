"""One `ModelStreamInfer` call: many requests in, their responses out."""

import asyncio
from functools import partial

from ropeway.core.errors import RopewayError
from ropeway.server.access import AuthenticationError, Caller
from ropeway.server.grpc.call import Call, Handler, Work
from ropeway.server.grpc.status import StatusCode
from ropeway.server.http.offload import Offload
from ropeway.server.http.request_budget import Lease, RequestBudget
from ropeway.server.triton.common.calls import submit_as
from ropeway.server.triton.common.extensions import Extensions, Prepared, TensorOptions
from ropeway.server.triton.common.parameters import EMPTY_FINAL_RESPONSE
from ropeway.server.triton.grpc.codec import (
    Decoded,
    decode_inference,
    encode_response,
    encode_stream_error,
)
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.model import MAX_OPEN_REQUESTS, Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.scheduling.response_order import ResponseOrder


async def read_shared_inputs(prepared: Prepared, options: TensorOptions, offload: Offload) -> None:
    """Copies a request's inputs from shared memory, within the budget."""
    with Lease(RequestBudget.of_this_loop()) as lease:
        lease.resize(options.input_bytes)
        await offload.call(options.input_bytes, prepared.read_inputs)


class InferenceStream(Handler):
    """A call's handler. Responses keep their requests' order, which clients with no ids rely on.

    Two kinds stand outside that order: a decoupled model's, and a backlogged sequence's, which
    would otherwise stall the very sequences whose END it waits for.
    """

    def __init__(
        self,
        caller: Caller,
        repository: Repository,
        extensions: Extensions,
        offload: Offload,
        call: Call,
    ) -> None:
        self._caller = caller
        self._repository = repository
        self._extensions = extensions
        self._offload = offload
        self._call = call
        self._order = ResponseOrder()
        self._open: dict[int, tuple[Model, Request, Prepared | None]] = {}
        self._client_is_done = False

    decode = staticmethod(decode_inference)

    def on_message(self, decoded: Decoded) -> Work | None:
        message, request, options = decoded
        if options and isinstance(request, Request):
            return partial(self._prepare_and_submit, message, request, options)
        self._submit(message, request, None)
        return None

    async def _prepare_and_submit(
        self, message: Message, request: Request, options: TensorOptions
    ) -> None:
        try:
            model = self._repository.find(message.model_name, message.model_version)
            prepared = self._extensions.prepare(self._caller, model, request, options)
            await read_shared_inputs(prepared, options, self._offload)
        except RopewayError as error:
            self._submit(message, error, None)
        else:
            self._submit(message, request, prepared)

    def _submit(
        self, message: Message, request: Request | RopewayError, prepared: Prepared | None
    ) -> None:
        if len(self._order) > MAX_OPEN_REQUESTS:  # Answered or not, they wait behind a slow one.
            problem = f"the stream has more than {MAX_OPEN_REQUESTS} requests open"
            self._call.abort(StatusCode.RESOURCE_EXHAUSTED, problem)
            return
        try:
            model = self._repository.find(message.model_name, message.model_version)
            if isinstance(request, RopewayError):
                raise request
        except RopewayError as error:
            self._order.enlist(partial(self._write_error, message.id))(Response(error=error))
            return
        self._open[request.key] = model, request, prepared
        if model.decoupled:
            wanted = message.parameters.get(EMPTY_FINAL_RESPONSE)
            request.respond = partial(self._write, request.key, bool(wanted and wanted.bool_param))
        else:
            group = model, request.sequence_id
            request.respond = self._order.enlist(partial(self._write, request.key, True), group)
            request.on_backlog = partial(self._order.step_aside, group)
        try:
            submit_as(self._caller, self._repository, model, request)
        except AuthenticationError as error:
            del self._open[request.key]
            self._call.abort(StatusCode.UNAUTHENTICATED, str(error))
        except RopewayError as error:
            request.respond(Response(error=error))

    def on_last_message(self) -> None:
        self._client_is_done = True
        self._finish_if_done()

    def on_end(self) -> None:
        for model, request, _ in list(self._open.values()):
            model.cancel(request)

    def _write(self, key: int, even_if_empty: bool, response: Response) -> None:
        model, request, prepared = self._open.pop(key) if response.final else self._open[key]
        if prepared:
            try:
                response = prepared.finish(response)
            except RopewayError as error:
                response = Response(error=error, final=response.final)
        if response.error:
            self._write_error(request.id, response)
        elif even_if_empty or response.outputs is not None:
            self._call.send(encode_response(model, request.id, response, streamed=True))
        if self._client_is_done:
            # Later, since refusals that waited their turn may be just behind this response.
            asyncio.get_running_loop().call_soon(self._finish_if_done)

    def _write_error(self, request_id: str, response: Response) -> None:
        self._call.send(encode_stream_error(request_id, response))

    def _finish_if_done(self) -> None:
        if not self._open:
            self._call.finish()
