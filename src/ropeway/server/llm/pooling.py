"""What every dialect's routes for embeddings and reranking share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, cast

from pydantic import ConfigDict, Field

from ropeway.core.pooling import PoolingRequest, PoolingResult
from ropeway.core.results import GenerationResult
from ropeway.server.access import Caller
from ropeway.server.llm.answer import AnswerWriter, Exchange
from ropeway.server.llm.bodies import SamplingBody
from ropeway.serving.served_model import ServedModel

MAX_TEXTS = 2048  # As OpenAI's.
_TEXTS_WRITTEN_ON_THE_LOOP = 4


def parse_inputs(value: object) -> object:
    """A list of inputs, from one or a list. The engine checks each."""
    if isinstance(value, str) or (isinstance(value, list) and value and type(value[0]) is int):
        return [value]
    if not isinstance(value, list):
        raise ValueError("Input should be a string, a list of token ids, or a list of these")
    if len(value) > MAX_TEXTS:
        raise ValueError(f"Input should have at most {MAX_TEXTS} items, not {len(value)}")
    return value


def _without_sampling(schema: dict[str, Any]) -> None:
    for name in SamplingBody.model_fields.keys() - {"model", "priority", "service_tier"}:
        del schema["properties"][name]


class PoolingBody(SamplingBody):
    """The fields of a request for vectors, besides its texts. It has no use for sampling's."""

    model_config = ConfigDict(json_schema_extra=_without_sampling)

    truncate: bool = False
    """Cuts a text that is too long for the model. Otherwise it is refused."""
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] = 0
    """As in vLLM: a length to cut to, or -1 for the model's limit."""

    def admit(self, model: ServedModel, caller: Caller) -> dict[str, Any]:
        """Keywords for preparing its texts. A full queue refuses it before they are tokenized."""
        model.backend.require_room(request := self.sampling(caller))
        asked = self.truncate_prompt_tokens
        limit = asked if asked > 0 else model.max_model_len if asked or self.truncate else None
        return {"truncate_to": limit, "priority": request.priority}


@dataclass(frozen=True, slots=True)
class _VectorWriter:
    write: Callable[[PoolingResult], dict[str, Any]]

    def whole(self, results: Sequence[GenerationResult]) -> dict[str, Any]:
        assert isinstance(results[0], PoolingResult)
        return self.write(results[0]) | {"system_fingerprint": results[0].system_fingerprint}


def pooling_exchange(
    request: PoolingRequest, caller: Caller, write: Callable[[PoolingResult], dict[str, Any]]
) -> Exchange:
    is_large = len(request.texts) > _TEXTS_WRITTEN_ON_THE_LOOP
    writer = cast(AnswerWriter, _VectorWriter(write))  # It is never asked for a stream.
    return Exchange(
        [cast(PoolingRequest, caller.own(request))], writer, stream=False, ending_blocks=is_large
    )
