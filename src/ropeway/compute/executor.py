"""The public side of the executor interface: bring any model, and have it served serially."""

from collections.abc import Iterable
from typing import Protocol

from ropeway.core.request import GenerationRequest
from ropeway.core.results import TokenChunk


class SerialModel(Protocol):
    """A model that generates for one request at a time."""

    def generate(self, request: GenerationRequest, /) -> Iterable[str | TokenChunk]:
        """Yield the output piece by piece. A generator is closed if its request ends early."""


class ModelExecutor(Protocol):
    """Anything with a `model` whose `generate(request)` yields text or `TokenChunk`s."""

    @property
    def model(self) -> SerialModel: ...
