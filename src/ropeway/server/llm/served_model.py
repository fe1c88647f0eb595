"""The model that the routes serve."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ropeway.chat.conversation import Conversation
from ropeway.core.errors import InvalidRequestError
from ropeway.core.request import GenerationRequest, PreparedRequest
from ropeway.engine.engine import InferenceEngine
from ropeway.server.errors import ModelNotFoundError
from ropeway.serving.response_store import ResponseStore
from ropeway.text.tokenizer import Tokenizer


class ServedModel:
    """One engine under each of `names`. The first is for requests that name none.

    The methods that take a prompt are slow for a long one, so keep that off the event loop.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        names: Sequence[str],
        template_arguments: Mapping[str, Any] | None = None,
        responses: ResponseStore | None = None,
        *,
        require_room: Callable[[GenerationRequest], None] = lambda sampling: None,
        on_continued: Callable[[str, str], None] = lambda response_id, previous_id: None,
    ) -> None:
        self.engine = engine
        self.responses = responses
        """None where nothing is stored, as in a batch."""
        self.require_room = require_room
        """Turns a request away from a full queue before its prompt is tokenized."""
        self.on_continued = on_continued
        """Lets a router keep a chain of responses on one replica."""
        self.pipeline = engine.pipeline
        self.names = names
        self.tokenizer: Tokenizer = engine.model.tokenizer
        self.max_model_len: int = engine.model.max_model_len
        self._template_arguments = dict(template_arguments or {})

    def resolve(self, name: str | None) -> str:
        if name and name not in self.names:
            served = ", ".join(map(repr, self.names))
            raise ModelNotFoundError(
                f"The model {name[:200]!r} does not exist. This server has {served}.", "model"
            )
        return name or self.names[0]

    def prepare_chat(self, chat: Conversation, sampling: GenerationRequest) -> PreparedRequest:
        self.require_room(sampling)
        return self.pipeline.prepare(sampling, self._with_defaults(chat))

    def encode_chat(self, chat: Conversation) -> list[int]:
        """The prompt's ids, even if they are too many for the context."""
        return self.pipeline.chat.encode(self._with_defaults(chat))[0]

    def _with_defaults(self, chat: Conversation) -> Conversation:
        return replace(chat, default_arguments=self._template_arguments)


@contextmanager
def fields_named(**wire_names: str) -> Iterator[None]:
    """Makes errors name a field as the client spelled it, and not as the engine does."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field in wire_names:
            error.args = (str(error).replace(error.field, wire_names[error.field], 1),)
            error.field = wire_names[error.field]
        raise
