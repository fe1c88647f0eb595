"""Serial serving, for a model that has only `generate`: one request at a time, a piece a tick."""

import logging
from collections.abc import Iterator
from typing import NamedTuple, get_args

from ropeway.compute.executor import SerialModel
from ropeway.core.errors import ExecutionError, InvalidRequestError, RopewayError
from ropeway.core.priority import PriorityRequest
from ropeway.core.request import GenerationRequest
from ropeway.core.results import FinishReason, TokenChunk
from ropeway.engine.output import SerialOutputProcessor
from ropeway.engine.scheduling.base import BaseScheduler, GenerationChannel
from ropeway.engine.settings import EngineSettings

logger = logging.getLogger(__name__)

SerialRequest = PriorityRequest[SerialOutputProcessor]


class Turn(NamedTuple):
    """The serial scheduler's plan: the request whose next piece is due."""

    req: SerialRequest | None
    """None only closes the stream of the request that has just ended."""
    planned_at_s: float


class SerialScheduler(BaseScheduler[SerialRequest, SerialOutputProcessor]):
    """A scheduler of one place. It never preempts: `generate` can't resume with the same output."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings, max_running=1)
        self._last_req: SerialRequest | None = None

    def plan(self, now: float) -> Turn | None:
        if self._may_admit(now) and not self.running and (first := self.queue.first(now)):
            self._start_running(first, now)
        last_req, self._last_req = self._last_req, next(iter(self.running.values()), None)
        self.active_decode_count = len(self.running)
        return Turn(self._last_req, now) if self._last_req or last_req else None

    def commit(self, turn: Turn, piece: TokenChunk | RopewayError, now: float) -> None:
        req = turn.req
        if req is None or req.channel.ended:
            return
        tokens_before = req.work.completion_tokens
        elapsed_ms = (now - turn.planned_at_s) * 1000
        self.stats.ticks += 1
        if tokens_before:
            self.stats.decode_ms += elapsed_ms
        else:
            self.stats.prefill_ms += elapsed_ms
        if isinstance(piece, RopewayError):
            self._end(req, piece, now)
            return
        self._emit(req, req.work.add_piece(piece), now)
        self.stats.generated_tokens += req.work.completion_tokens - tokens_before

    def _new_entry(
        self, output: SerialOutputProcessor, channel: GenerationChannel
    ) -> SerialRequest:
        return SerialRequest(output.request.priority, self.queue.next_arrival(), output, channel)


class SerialRunner:
    """The owner of the model's open stream, which only the worker thread touches."""

    def __init__(self, model: SerialModel) -> None:
        self._model = model
        self._req: SerialRequest | None = None
        self._pieces: Iterator[object] = iter(())

    def advance(self, turn: Turn) -> TokenChunk | RopewayError:
        try:
            if turn.req is not self._req:
                self.close()
                self._req = turn.req
                if turn.req:
                    self._pieces = self._open(turn.req.work.request)
            return _as_chunk(next(self._pieces, TokenChunk(finish_reason="stop")))
        except InvalidRequestError as error:
            return error
        except Exception as error:
            return ExecutionError.caused_by(error)

    def close(self) -> None:
        pieces, self._pieces = self._pieces, iter(())
        try:
            if close := getattr(pieces, "close", None):
                close()
        except Exception:  # its request has ended, and the next must not suffer for it
            logger.exception("The model failed while closing a request's stream")

    def _open(self, request: GenerationRequest) -> Iterator[object]:
        if request.max_tokens == 0 and request.prompt_logprobs is None:
            return iter([TokenChunk(finish_reason="length")])
        return iter(self._model.generate(request))


def _as_chunk(piece: object) -> TokenChunk:
    """A copy that is safe to commit: a malformed piece must fail its request, not the worker."""
    if isinstance(piece, str):
        return TokenChunk(piece)
    if not (
        isinstance(piece, TokenChunk)
        and isinstance(piece.text, str)
        and piece.finish_reason in (None, *get_args(FinishReason))
    ):
        raise TypeError(f"generate() must yield text or valid TokenChunks, not {piece!r:.80}")
    return TokenChunk(
        piece.text,
        tuple(piece.token_ids),
        logprobs=None if piece.logprobs is None else tuple(piece.logprobs),
        prompt_logprobs=None if piece.prompt_logprobs is None else tuple(piece.prompt_logprobs),
        finish_reason=piece.finish_reason,
    )
