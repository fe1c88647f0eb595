"""Sequences: contexts that are held between requests, each of which continues one."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Self

from ropeway.core.errors import ExecutionError, InvalidRequestError, RopewayError
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.backend import Backend, GenerationHandle
from ropeway.engine.local_backend import LocalBackend
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.scheduling.base import GenerationChannel

_RETENTION_S = 3600  # renewed by each request


class _Tokenized(list[int]):
    """A text's ids within a context. Whether it opens one is known only when its turn comes."""

    as_opening: list[int]


class SequenceContext:
    """A sequence on any backend, for a caller that submits one request at a time.

    Between requests it holds only its tokens, so it outlasts a replica. Its KV pages are cached,
    and evicted last.
    """

    def __init__(
        self, pipeline: RequestPipeline, backend: Backend, token_ids: Iterable[int]
    ) -> None:
        self._pipeline = pipeline
        self._backend = backend
        if context := tuple(token_ids):
            pipeline.prepare(GenerationRequest(prompt_token_ids=context, max_tokens=0))
        self._latest: tuple[tuple[int, ...], Sequence[int], Future[GenerationResult] | None]
        self._latest = context, (), None
        """The context before the latest request, that request's whole prompt, and its outcome."""
        self._key = f"sequence {uuid.uuid4().hex}"
        self._salts: set[str | None] = set()

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The prompts and answers of the requests that have succeeded, in order."""
        before, prompt, future = self._latest
        if future and future.done() and not future.cancelled() and not future.exception():
            return (*prompt, *future.result().token_ids)
        return before

    def prepare(self, request: GenerationRequest) -> PreparedRequest:
        """Validate, tokenize and compile what a request adds. Raises `InvalidRequestError`."""
        if not isinstance(request, GenerationRequest):
            raise InvalidRequestError(f"Expected a GenerationRequest, not {request!r:.40}.")
        if request.messages is not None or (
            isinstance(request, PreparedRequest) and request.images
        ):
            raise InvalidRequestError("A sequence takes a prompt, not messages.", "messages")
        if request.n != 1:
            raise InvalidRequestError("n must be 1 in a sequence.", "n")
        prepared = self._pipeline.prepare(request)
        token_ids = prepared.prompt_token_ids or ()
        if isinstance(request.prompt_token_ids, _Tokenized):
            token_ids = request.prompt_token_ids
        elif request.prompt is not None:
            tokenizer = self._pipeline.model.tokenizer
            tokenized = _Tokenized(tokenizer.encode(request.prompt, add_special_tokens=False))
            tokenized.as_opening = list(token_ids)
            token_ids = tokenized
        return replace(prepared, prompt_token_ids=token_ids)

    def submit(self, request: PreparedRequest) -> GenerationHandle:
        """Takes what `prepare` gave. A request that fails leaves the context as it was."""
        request = self._after_context(request)
        handle = self._backend.submit(request)
        self._follow(request, handle)
        return handle

    def close(self) -> None:
        """Once its latest request has ended, its pages lose their priority."""
        if future := self._latest[2]:
            future.add_done_callback(lambda _: self._release())

    def _after_context(self, request: PreparedRequest) -> PreparedRequest:
        context, added = self.token_ids, request.prompt_token_ids or ()
        if not context and isinstance(added, _Tokenized):
            added = added.as_opening
        request = replace(
            request,
            prompt_token_ids=[*context, *added],
            prompt_cache_key=self._key,
            prompt_cache_retention_s=_RETENTION_S,
        )
        return self._pipeline.prepare(request)

    def _follow(self, request: PreparedRequest, handle: GenerationHandle) -> None:
        self._latest = self.token_ids, request.prompt_token_ids or (), handle.future
        self._salts.add(request.cache_salt)

    def _release(self) -> None:
        for salt in tuple(self._salts):
            self._backend.release_prompt_cache(self._key, salt)


@dataclass(slots=True)
class _Turn:
    request: PreparedRequest
    handle: GenerationHandle
    channel: GenerationChannel
    has_started: bool = False


class GenerationSequence(SequenceContext):
    """A sequence that queues its requests, from `InferenceEngine.open_sequence`. Thread-safe."""

    _backend: LocalBackend

    def __init__(self, backend: LocalBackend, token_ids: Iterable[int]) -> None:
        if backend.pipeline is None:
            raise InvalidRequestError("A model that is served serially has no sequences.")
        super().__init__(backend.pipeline, backend, token_ids)
        self._turns = deque[_Turn]()
        self._lock = threading.Lock()
        self._is_closed = self._is_advancing = False

    @property
    def is_idle(self) -> bool:
        """Whether all its requests have ended."""
        with self._lock:
            return self._first_open_turn() is None

    def submit(
        self,
        request: GenerationRequest,
        on_created: Callable[[GenerationHandle], object] | None = None,
    ) -> GenerationHandle:
        """Append the request's prompt and its answer, once those submitted before it have ended.

        A request that fails or is aborted leaves the context as it was.
        """
        if self._is_closed:
            raise InvalidRequestError("The sequence is closed.")
        request = self.prepare(request)
        handle, channel = self._backend.hold_back(request.caller, on_created)
        with self._lock:
            self._turns.append(_Turn(request, handle, channel))
        handle.future.add_done_callback(lambda _: self._advance())
        self._advance()
        return handle

    def close(self) -> None:
        """Take no more requests. Once those submitted have ended, its pages lose their priority."""
        self._is_closed = True
        self._advance()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _first_open_turn(self) -> _Turn | None:
        while self._turns and self._turns[0].handle.future.done():
            self._turns.popleft()
        return self._turns[0] if self._turns else None

    def _advance(self) -> None:
        """Starting a turn may end it and so call this again, which must not nest ever deeper."""
        with self._lock:
            if self._is_advancing:
                return
            self._is_advancing = True
        while turn := self._take_turn():
            self._start(turn)
        if self._is_closed and self.is_idle:
            self._release()

    def _take_turn(self) -> _Turn | None:
        with self._lock:
            if (turn := self._first_open_turn()) is None or turn.has_started:
                self._is_advancing = False
                return None
            turn.has_started = True
            return turn

    def _start(self, turn: _Turn) -> None:
        try:
            request = self._after_context(turn.request)
            self._follow(request, turn.handle)  # first, since its caller may be waiting already
            self._backend.let_in(request, turn.handle.request_id, turn.channel)
        except RopewayError as error:
            self._backend.end_early(turn.channel, error)
        except Exception as error:  # in a callback it would only be logged, and the handle hang
            self._backend.end_early(turn.channel, ExecutionError.caused_by(error))
