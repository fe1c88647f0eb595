"""The protocol between a server and whatever generates for it."""

from typing import Protocol

from ropeway.core.handle import RequestHandle
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk

GenerationHandle = RequestHandle[TokenChunk, GenerationResult]


class Backend(Protocol):
    """What runs one model's prepared requests: the local engine, or the replicas' client.

    A server calls `submit` on its event loop, and the rest from any thread.
    """

    @property
    def is_alive(self) -> bool:
        """False once it is closed, or has failed for good."""

    @property
    def is_accepting(self) -> bool:
        """Whether it is alive and not draining."""

    def submit(self, request: PreparedRequest) -> GenerationHandle:
        """Raises `EngineClosedError`. Any other error comes through the handle."""

    def require_room(self, request: GenerationRequest) -> None:
        """Raises `TurnedAwayError` if a full queue is known to refuse this unprepared request.

        An overloaded server would otherwise spend its cores tokenizing prompts that it refuses.
        """

    def link_prompt_cache(self, prompt_cache_key: str, earlier_key: str) -> None:
        """Asks that requests with this key run where the earlier key's pages are."""

    def release_prompt_cache(self, prompt_cache_key: str, cache_salt: str | None) -> None:
        """Ends the retention that requests with this key and salt have asked for so far."""

    def stop_accepting(self) -> None:
        """Refuses new requests from now on, for good. It never blocks."""

    def drain(self, timeout_s: float) -> bool:
        """Stops accepting, and blocks until the open ones end. True if all did."""

    def close(self) -> None:
        """Ends every open request with `EngineClosedError`, and blocks until it has stopped."""
