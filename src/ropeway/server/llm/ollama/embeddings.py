"""`/api/embed`, and the older `/api/embeddings`. As in Ollama, both cut a text that is too long."""

import time
from typing import Annotated, Any

import numpy as np
from pydantic import Field, PlainValidator

from ropeway.chat.conversation import Json
from ropeway.compute import elementary
from ropeway.core.pooling import PoolingResult
from ropeway.engine.pooling.inputs import prepare_embedding
from ropeway.server.access import Caller
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import TEXTS_SCHEMA
from ropeway.server.llm.pooling import PoolingBody, parse_inputs, pooling_exchange
from ropeway.serving.served_model import ServedModel


class _Body(PoolingBody):
    truncate: bool = True
    options: Any = None
    """Has no effect: these concern sampling and loading."""
    keep_alive: Any = None
    """How long the model stays loaded when idle: seconds, or such as 1h30m. Negative is for
    ever."""


class EmbedBody(_Body):
    input: Annotated[
        list[str | list[int]],
        PlainValidator(lambda given: [] if given == "" else parse_inputs(given)),
        TEXTS_SCHEMA,
    ] = Field(default_factory=list)
    """A text or its token ids, or a list of up to 2,048 of these."""
    dimensions: int = 0
    """Keeps only so many of each vector's first values. 0 is all."""


class EmbeddingsBody(_Body):
    prompt: str = ""
    """The text."""


def embed(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body, started_ns = EmbedBody.read(fields), time.monotonic_ns()

    def write(result: PoolingResult) -> Json:
        vectors, pooler = result.vectors, model.pipeline.model.pooler
        if pooler and not pooler.normalizes:  # This route's clients count on a length of 1.
            lengths = elementary.lengths(vectors)
            vectors = np.divide(vectors, lengths, out=vectors, where=lengths > 0)
        return {
            "model": body.model or model.name,
            "embeddings": [vector.tolist() for vector in vectors],
            "total_duration": time.monotonic_ns() - started_ns,
            "prompt_eval_count": result.usage.prompt_tokens,
        }

    options = body.admit(model, caller)
    options["dimensions"] = body.dimensions or None
    request = prepare_embedding(model.pipeline.model, body.input, **options)
    return pooling_exchange(request, caller, write)


def embeddings(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = EmbeddingsBody.read(fields)
    texts = [body.prompt] if body.prompt else []
    request = prepare_embedding(model.pipeline.model, texts, **body.admit(model, caller))
    return pooling_exchange(request, caller, lambda r: {"embedding": r.vectors.ravel().tolist()})
