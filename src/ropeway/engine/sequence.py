"""A context that the engine holds between requests, each of which continues it."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol, Self

from ropeway.core.errors import ExecutionError, InvalidRequestError, RopewayError
from ropeway.core.request import GenerationRequest
from ropeway.engine.bulk import GenerationHandle
from ropeway.engine.scheduling.base import GenerationChannel
from ropeway.models.language_model import LanguageModel

_RETENTION_S = 3600  # renewed by each request


class SequenceReception(Protocol):
    """What a sequence needs of `Reception`, for which a router may stand in."""

    @property
    def model(self) -> LanguageModel | None: ...

    def prepare(self, request: GenerationRequest) -> GenerationRequest: ...

    def hold_back(
        self, caller: str | None, on_created: Callable[[GenerationHandle], object] | None
    ) -> tuple[GenerationHandle, GenerationChannel]: ...

    def let_in(
        self, request: GenerationRequest, request_id: str, channel: GenerationChannel
    ) -> None: ...

    def end_early(self, channel: GenerationChannel, error: RopewayError) -> None: ...

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None) -> None: ...


class _Tokenized(list[int]):
    """A text's ids within a context. Whether it opens one is known only when its turn comes."""

    as_opening: list[int]


@dataclass(slots=True)
class _Turn:
    request: GenerationRequest
    handle: GenerationHandle
    channel: GenerationChannel
    prompt_token_ids: list[int] | None = None
    """The context and what the request adds to it, once it has started."""


class GenerationSequence:
    """Comes from `InferenceEngine.open_sequence`. Every method is thread-safe.

    Between requests it holds only its tokens. Its KV pages are cached, and evicted last.
    """

    def __init__(self, reception: SequenceReception, token_ids: Iterable[int]) -> None:
        if reception.model is None:
            raise InvalidRequestError("A model that is served serially has no sequences.")
        self._reception = reception
        self._tokenizer = reception.model.tokenizer
        self._token_ids = tuple(token_ids)
        if self._token_ids:
            reception.prepare(GenerationRequest(prompt_token_ids=self._token_ids, max_tokens=0))
        self._key = f"sequence {uuid.uuid4().hex}"
        self._salts: set[str | None] = set()
        self._turns = deque[_Turn]()
        self._lock = threading.Lock()
        self._is_closed = self._is_advancing = False

    @property
    def token_ids(self) -> tuple[int, ...]:
        """The prompts and answers of the requests that have succeeded, in order."""
        with self._lock:
            self._settle()
            return self._token_ids

    @property
    def is_idle(self) -> bool:
        """Whether all its requests have ended."""
        with self._lock:
            self._settle()
            return not self._turns

    def prepare(self, request: GenerationRequest) -> GenerationRequest:
        """Validate, tokenize and compile, as `submit` would. Raises `InvalidRequestError`."""
        if isinstance(request, GenerationRequest):
            if request.messages is not None:
                raise InvalidRequestError("A sequence takes a prompt, not messages.", "messages")
            if request.n != 1:
                raise InvalidRequestError("n must be 1 in a sequence.", "n")
        prepared = self._reception.prepare(request)
        token_ids = prepared.prompt_token_ids or ()
        if isinstance(request.prompt_token_ids, _Tokenized):
            token_ids = request.prompt_token_ids
        elif request.prompt is not None:
            tokenized = _Tokenized(self._tokenizer.encode(request.prompt, add_special_tokens=False))
            tokenized.as_opening = list(token_ids)
            token_ids = tokenized
        return replace(prepared, prompt_token_ids=token_ids)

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
        handle, channel = self._reception.hold_back(request.caller, on_created)
        with self._lock:
            self._turns.append(_Turn(request, handle, channel))
            self._salts.add(request.cache_salt)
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

    def _settle(self) -> None:
        """A future wakes its waiters before it runs its callbacks, so readers do this too."""
        while self._turns and (future := self._turns[0].handle.future).done():
            prompt_token_ids = self._turns.popleft().prompt_token_ids
            if prompt_token_ids and not future.cancelled() and not future.exception():
                self._token_ids = (*prompt_token_ids, *future.result().token_ids)

    def _advance(self) -> None:
        """Starting a turn may end it and so call this again, which must not nest ever deeper."""
        with self._lock:
            if self._is_advancing:
                return
            self._is_advancing = True
        while turn := self._take_turn():
            self._start(turn)
        if self._is_closed and self.is_idle:
            for salt in tuple(self._salts):
                self._reception.release_prompt_cache(self._key, salt)

    def _take_turn(self) -> _Turn | None:
        with self._lock:
            self._settle()
            if not self._turns or (turn := self._turns[0]).prompt_token_ids is not None:
                self._is_advancing = False
                return None
            added = turn.request.prompt_token_ids or ()
            if not self._token_ids and isinstance(added, _Tokenized):
                added = added.as_opening
            turn.prompt_token_ids = [*self._token_ids, *added]
            return turn

    def _start(self, turn: _Turn) -> None:
        request = replace(
            turn.request,
            prompt_token_ids=turn.prompt_token_ids,
            prompt_cache_key=self._key,
            prompt_cache_retention_s=_RETENTION_S,
        )
        try:
            self._reception.let_in(request, turn.handle.request_id, turn.channel)
        except RopewayError as error:
            self._reception.end_early(turn.channel, error)
        except Exception as error:  # in a callback it would only be logged, and the handle hang
            self._reception.end_early(turn.channel, ExecutionError.caused_by(error))
