"""A loaded model: all that a dialect knows of a language model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ropeway.chat.conversation import Conversation
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.backend import Backend
from ropeway.engine.pipeline import RequestPipeline
from ropeway.engine.sequence import SequenceContext
from ropeway.models.language_model import fingerprint_of
from ropeway.serving.response_store import ResponseStore
from ropeway.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class ServedModel:
    """A model under one name: the pipeline that prepares requests, and the backend that runs them.

    The methods that take a prompt are slow for a long one, so keep that off the event loop.
    """

    name: str
    pipeline: RequestPipeline
    backend: Backend
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    responses: ResponseStore | None = None
    """None where nothing is stored, as in a batch."""
    waited_s: float = 0.0
    """How long the request that holds it waited for it to be loaded."""

    @property
    def tokenizer(self) -> Tokenizer:
        return self.pipeline.model.tokenizer

    @property
    def max_model_len(self) -> int:
        return self.pipeline.model.max_model_len

    def for_name(self, name: object) -> "ServedModel":
        """The adapter that has this name, if one has."""
        if isinstance(name, str) and name in self.pipeline.model.adapters:
            return replace(self, name=name, pipeline=self.pipeline.for_adapter(name))
        return self

    def system_fingerprint(self, of_engine: str | None) -> str | None:
        """That of the engine that answered, with the template's defaults, which only this knows."""
        if of_engine and self.template_arguments:
            return fingerprint_of(of_engine, dict(self.template_arguments))
        return of_engine

    def provenance(self, result: GenerationResult) -> dict[str, Any]:
        """The fields with which an answer can be had again, or verified."""
        fingerprint = self.system_fingerprint(result.system_fingerprint)
        fields = {"system_fingerprint": fingerprint, "seed": result.seed}
        return {name: value for name, value in fields.items() if value is not None}

    def prepare_chat(self, chat: Conversation, sampling: GenerationRequest) -> PreparedRequest:
        self.backend.require_room(sampling)
        return self.pipeline.prepare(sampling, self._with_defaults(chat))

    def encode_chat(self, chat: Conversation, salt: str | None) -> list[int]:
        """The prompt's ids, even if they are too many for the context."""
        return self.pipeline.encode_chat(self._with_defaults(chat), salt=salt)[0]

    def open_sequence(self, token_ids: Iterable[int]) -> SequenceContext:
        return SequenceContext(self.pipeline, self.backend, token_ids)

    def _with_defaults(self, chat: Conversation) -> Conversation:
        return replace(chat, default_arguments=self.template_arguments)
