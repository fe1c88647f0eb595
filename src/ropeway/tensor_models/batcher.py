"""The sequence batcher as a library, with no server and no model repository."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from ropeway.core.channel import Channel, Outbox
from ropeway.core.errors import (
    EngineClosedError,
    ExecutionError,
    InvalidRequestError,
    RopewayError,
)
from ropeway.core.fork import ForkGuard
from ropeway.core.handle import RequestHandle
from ropeway.core.priority import Priority
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.config.checks import check_config
from ropeway.tensor_models.config.messages import Message, ModelConfig
from ropeway.tensor_models.config.reading import fill_defaults
from ropeway.tensor_models.request import WIRE_PRIORITIES, Request, Response
from ropeway.tensor_models.runtimes.thread_instance import ThreadInstance
from ropeway.tensor_models.scheduling.model import ScheduledModel
from ropeway.tensor_models.scheduling.sequence_scheduler import SequenceScheduler
from ropeway.tensor_models.signature import OpenSignature
from ropeway.tensor_models.tensors import Array, Tensors, from_array, to_array

Arrays: TypeAlias = dict[str, Array]
_AGING_S = 30.0


@dataclass(slots=True, eq=False)
class SequenceRequest:
    """One step of a sequence. Each array has a leading batch axis of one row.

    The model is handed requests of this type too, with the controls and the state among `inputs`.
    """

    inputs: Mapping[str, Any]
    _: KW_ONLY
    sequence_id: SequenceId = 0
    start: bool = False
    end: bool = False
    priority: Priority = Priority.NORMAL
    timeout_ms: float = 0.0
    """The longest that its sequence may wait in the backlog. 0 is for ever."""
    _rescheduled: bool = field(default=False, init=False, repr=False)

    def reschedule(self) -> None:
        """For an iterative model to call in `execute`: run this request again."""
        self._rescheduled = True


class SequenceModel(Protocol):
    """What a batcher runs. It may also have `on_sequence_end(sequence_id, reason)`."""

    def execute(
        self, requests: list[SequenceRequest]
    ) -> Sequence[Mapping[str, ArrayLike] | Exception | None]:
        """One result for each request: its outputs, or the exception that fails it alone."""


class SequenceBatcher:
    """Batches requests across sequences for `model`, or for a list of its instances.

    Each instance runs on its own thread. `config` is a `ModelSequenceBatching`, which is copied.
    `max_queue_size` bounds the backlog, `ragged_inputs` names inputs whose shapes may differ within
    a batch, and `initial_state_dir` holds the states' `data_file`s. `submit` is safe from any
    thread. Padding has `sequence_id` 0, and state outputs are not passed on to the caller.
    """

    def __init__(
        self,
        model: SequenceModel | list[SequenceModel],
        config: Message,
        *,
        max_batch_size: int = 8,
        max_queue_size: int = 1024,
        ragged_inputs: Sequence[str] = (),
        initial_state_dir: str | Path = ".",
    ) -> None:
        models = model if isinstance(model, list) else [model]
        if not models or max_batch_size < 1 or max_queue_size < 0:
            raise ValueError("A batcher needs a model, and sizes that are positive.")
        full = ModelConfig(name=type(models[0]).__name__, max_batch_size=max_batch_size)
        # By its bytes, since it may be of tritonclient's class.
        full.sequence_batching.ParseFromString(config.SerializeToString())
        fill_defaults(full)
        check_config(full)
        for name in ragged_inputs:
            full.input.add(name=name, allow_ragged_batch=True)
        full.input.add(optional=True)  # Inputs are not declared, so their shapes may always vary.
        scheduler = SequenceScheduler(
            full,
            len(models),
            max_backlog=max_queue_size,
            aging_s=_AGING_S,
            initial_state_dir=Path(initial_state_dir),
        )
        self._outbox = Outbox()
        self._closed = False
        self._closing = Lock()
        self._fork_guard = ForkGuard("batcher")
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="ropeway-batcher", daemon=True)
        self._thread.start()
        self._model = asyncio.run_coroutine_threadsafe(
            _start(full, scheduler, models), self._loop
        ).result()

    def submit(self, request: SequenceRequest) -> RequestHandle[Arrays, Arrays]:
        """Queue a request. Its handle yields each response, and its result is the last one."""
        self._fork_guard.check()
        inner = _internal(request)
        channel = Channel[Arrays, Arrays](self._outbox)
        inner.respond = partial(self._respond, channel, [{}])
        handle = RequestHandle(str(inner.key), channel, partial(self._abort, inner))
        if not self._call_soon(partial(self._submit, inner)):
            raise EngineClosedError("The batcher is closed.")
        return handle

    def close(self) -> None:
        """End every open request with `EngineClosedError`, once running batches have returned."""
        if self._fork_guard.is_forked:
            return
        with self._closing:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._model.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_soon(self, action: Callable[[], None]) -> bool:
        with self._closing:
            if not self._closed:
                self._loop.call_soon_threadsafe(action)
            return not self._closed

    def _abort(self, request: Request) -> None:
        self._call_soon(partial(self._model.cancel, request))

    def _submit(self, request: Request) -> None:
        try:
            self._model.submit(request)
        except RopewayError as error:
            request.respond(Response(error=error))

    def _respond(
        self, channel: Channel[Arrays, Arrays], latest: list[Arrays], response: Response
    ) -> None:
        if response.outputs is not None:
            latest[0] = {name: to_array(tensor) for name, tensor in response.outputs.items()}
            channel.admit()
            channel.put(latest[0])
        if response.final:
            channel.end(response.error or latest[0])
        self._outbox.take().deliver()


async def _start(
    config: Message, scheduler: SequenceScheduler, models: list[SequenceModel]
) -> ScheduledModel:
    makers = [
        partial(ThreadInstance, partial(_run, model), getattr(model, "on_sequence_end", None))
        for model in models
    ]
    scheduled = ScheduledModel(config, 1, scheduler, makers)
    scheduled.signature = OpenSignature(config)
    return scheduled


def _packed(arrays: Mapping[str, ArrayLike]) -> Tensors:
    return {name: from_array(np.asarray(array)) for name, array in arrays.items()}


def _internal(request: SequenceRequest) -> Request:
    sequence_id = request.sequence_id
    if not isinstance(sequence_id, str):
        if not isinstance(sequence_id, int | np.integer) or not 0 <= sequence_id < 2**64:
            raise InvalidRequestError("sequence_id must be a string or a uint64.", "sequence_id")
        sequence_id = int(sequence_id)
    try:
        inputs = _packed(request.inputs)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"inputs must be arrays: {error}", "inputs") from error
    return Request(
        inputs,
        sequence_id=sequence_id,
        start=bool(request.start),
        end=bool(request.end),
        priority=WIRE_PRIORITIES[Priority(request.priority)],
        timeout_us=max(0, round(request.timeout_ms * 1000)),
    )


def _run(
    model: SequenceModel, batch: list[Request], is_under_way: Event
) -> tuple[list[Response], None]:
    requests = [
        SequenceRequest(
            {name: to_array(tensor) for name, tensor in request.model_inputs.items()},
            sequence_id=request.sequence_id,
            start=request.start,
            end=request.end,
        )
        for request in batch
    ]
    is_under_way.set()
    results = model.execute(requests[:])
    if len(results) != len(requests):
        raise ValueError(f"`execute` returned {len(results)} results for {len(requests)} requests")
    responses = [
        Response(error=ExecutionError.caused_by(result))
        if isinstance(result, Exception)
        else Response(None if result is None else _packed(result), final=not request._rescheduled)
        for request, result in zip(requests, results, strict=True)
    ]
    return responses, None  # A batcher shows no statistics.
