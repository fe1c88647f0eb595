"""An instance that runs inside this process, on a thread of its own."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import Event, Thread
from typing import TypeAlias

from ropeway.core.errors import ExecutionError
from ropeway.core.sequence import SequenceId
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.runtimes.instance import Execution, Instance, InstanceListener, Span

logger = logging.getLogger(__name__)

RunBatch: TypeAlias = Callable[[list[Request], Event], tuple[list[Response], Span | None]]
"""Gives one response to each request. One that is not final reschedules its request.

It sets the event when the inputs are ready, just before it calls the model.
"""

_LEAST_HANDED_OVER_REQUESTS = 4  # Fewer leave the event loop too little to do meanwhile.
_LONGEST_HANDOVER_S = 0.001


class ThreadInstance(Instance):
    def __init__(
        self,
        run: RunBatch,
        on_sequence_end: Callable[[SequenceId, str], None] | None,
        listener: InstanceListener,
        index: int,
    ) -> None:
        super().__init__(listener, index)
        self._run = run
        self._on_sequence_end = on_sequence_end
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = Thread(target=self._work, name="ropeway-instance", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Request]) -> None:
        self._jobs.put(partial(self._execute, requests, is_under_way := Event()))
        # A busy event loop would keep the GIL, and the model would start only when it fell idle.
        if len(requests) >= _LEAST_HANDED_OVER_REQUESTS:
            is_under_way.wait(_LONGEST_HANDOVER_S)

    def notice_sequence_end(self, sequence_id: SequenceId, reason: str) -> None:
        if self._on_sequence_end:
            self._jobs.put(partial(self._on_sequence_end, sequence_id, reason))

    async def close(self) -> None:
        self._jobs.put(None)
        await asyncio.to_thread(self._thread.join)

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            try:
                job()
            except Exception:
                logger.exception("The model's on_sequence_end failed")

    def _execute(self, requests: list[Request], is_under_way: Event) -> None:
        try:
            responses, span = self._run(requests, is_under_way)
            answers = list(zip(requests, responses, strict=True))
        except BaseException as cause:
            error = ExecutionError.caused_by(cause, "Failed to process the request(s)")
            answers, span = [(request, Response(error=error)) for request in requests], None
        answers = [(request, response) for request, response in answers if request.rows]
        rescheduled = {request for request, response in answers if not response.final}
        execution = Execution(answers, rescheduled, span)
        self._loop.call_soon_threadsafe(self._listener.on_executed, self._index, execution)
