"""One instance of a Python model, whose process is restarted whenever it dies."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ropeway.core.errors import ExecutionError, ModelLoadError, RopewayError
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.errors import ReportedError, UnsupportedRequestError, code_of
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.runtimes.instance import Answers, Execution, Instance, InstanceListener
from ropeway.tensor_models.runtimes.python.frames import END_FLAG, START_FLAG, Answer, Row
from ropeway.tensor_models.runtimes.python.metric_store import CustomMetrics
from ropeway.tensor_models.runtimes.python.process import ModelProcess

logger = logging.getLogger(__name__)

_FIRST_RETRY_S = 0.25
_LONGEST_RETRY_S = 5.0


class PythonInstance(Instance):
    """`spawn` gives a process that has imported the model. `first` is one that is there already."""

    def __init__(
        self,
        spawn: Callable[[], Awaitable[ModelProcess]],
        first: ModelProcess | None,
        args: dict[str, str],
        listener: InstanceListener,
        index: int,
    ) -> None:
        super().__init__(listener, index)
        self._spawn = spawn
        self._first = first
        self._args = args
        self._process: ModelProcess | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._open: dict[int, Request] = {}
        self._cancelled_keys: set[int] = set()
        self._unheard_ends: list[tuple[SequenceId, str]] = []

    async def start(self) -> None:
        await self._initialize(self._first or await self._spawn())
        self._supervisor = asyncio.create_task(self._supervise())

    def execute(self, requests: list[Request]) -> None:
        assert self._process is not None
        rows: list[Row] = []
        for r in requests:
            if r.rows:
                self._open[r.key] = r
            flags = r.start * START_FLAG | r.end * END_FLAG
            details = r.id, r.sequence_id, flags, r.timeout_us, r.parameters
            rows.append((r.key, r.model_inputs, r.output_names, *details))
        self._process.send("execute", rows)

    def notice_cancelled(self, request: Request) -> None:
        if request.key in self._open and self._process:
            self._cancelled_keys = {key for key in self._cancelled_keys if key in self._open}
            self._cancelled_keys.add(request.key)
            self._process.send_aside("cancelled", self._cancelled_keys)
            if request.finished:
                del self._open[request.key]

    def notice_sequence_end(self, sequence_id: SequenceId, reason: str) -> None:
        if self._process:
            self._process.send("sequence_end", sequence_id, reason)
        else:
            self._unheard_ends.append((sequence_id, reason))

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            with suppress(asyncio.CancelledError):
                await self._supervisor
        if self._process:
            await self._process.stop()

    async def _initialize(self, process: ModelProcess) -> None:
        await process.initialize(self._args, self._on_result)
        self._process = process

    async def _supervise(self) -> None:
        name = self._args["model_instance_name"]
        while self._process:
            cause = await asyncio.shield(self._process.exited)
            logger.error("Instance '%s': %s. Restarting it", name, cause)
            self._process = None
            unanswered, self._open = list(self._open.values()), {}
            error = ExecutionError(f"Instance '{name}': {cause}; it is being restarted")
            self._listener.on_lost(self._index, unanswered, error)
            await self._restart(name)
            while self._unheard_ends:
                self.notice_sequence_end(*self._unheard_ends.pop(0))
            self._listener.on_restart(self._index, None)

    async def _restart(self, name: str) -> None:
        delay_s = _FIRST_RETRY_S
        while self._process is None:
            try:
                await self._initialize(await self._spawn())
            except (ModelLoadError, OSError) as cause:
                error = ExecutionError(f"Instance '{name}' could not be restarted: {cause}")
                logger.error("%s", error)
                self._listener.on_restart(self._index, error)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _LONGEST_RETRY_S)

    def _on_result(self, message: tuple[Any, ...]) -> None:
        if message[0] == "executed":
            answers = self._resolve(message[1])
            rescheduled = {self._open[key] for key in message[2] if key in self._open}
            self._listener.on_executed(self._index, Execution(answers, rescheduled, message[3]))
        else:
            self._listener.on_answers(self._index, self._resolve(message[1]))

    def _resolve(self, answers: list[Answer]) -> Answers:
        resolved = []
        for key, outputs, error, final, parameters in answers:
            if request := self._open.pop(key, None) if final else self._open.get(key):
                failure = ReportedError(*error) if error else None
                resolved.append((request, Response(outputs, failure, final, parameters)))
        return resolved


def answer_question(
    find_model: Callable[[str, str], Model],
    metrics: CustomMetrics,
    process: ModelProcess,
    message: tuple[Any, ...],
) -> None:
    """Does what a model asks of the server, which it may as soon as it is being imported."""
    if message[0] == "update_metric":
        metrics.update(*message[1:])
        return
    kind, number, *details = message
    reply = partial(_reply, process, number)
    try:
        if kind == "call":
            _call(find_model(*details[:2]), reply, *details[2:])
        elif kind == "read_metric":
            reply(Response(parameters={"value": metrics.value(*details)}))
        elif kind == "declare_metric":
            metrics.declare(process.exited, *details)
            reply(Response())
        else:
            find_model(*details)
            reply(Response())
    except RopewayError as error:
        reply(Response(error=error))


def _call(model: Model, reply: Callable[[Response], None], streams: bool, row: Row) -> None:
    if model.decoupled and not streams:
        raise UnsupportedRequestError(
            f"model '{model.name}' is decoupled: use exec(decoupled=True)"
        )
    _, inputs, output_names, request_id, sequence_id, flags, timeout_us, parameters = row
    model.submit(
        Request(
            inputs,
            output_names,
            request_id,
            sequence_id,
            start=bool(flags & START_FLAG),
            end=bool(flags & END_FLAG),
            timeout_us=timeout_us,
            parameters=parameters,
            respond=reply,
        )
    )


def _reply(process: ModelProcess, number: int, response: Response) -> None:
    error = (str(response.error), code_of(response.error)) if response.error else None
    answer = number, response.outputs, error, response.final, response.parameters
    process.send_aside("reply", answer)
