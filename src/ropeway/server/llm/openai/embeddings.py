"""`/v1/embeddings`, and `/v1/rerank` as Cohere, Jina and vLLM have it."""

import base64
from typing import Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator

from ropeway.chat.conversation import Json
from ropeway.core.errors import refusal
from ropeway.core.pooling import PoolingResult
from ropeway.engine.pooling.inputs import prepare_embedding, prepare_reranking
from ropeway.server.access import Caller
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.bodies import TEXTS_SCHEMA, Count, Items
from ropeway.server.llm.pooling import MAX_TEXTS, PoolingBody, parse_inputs, pooling_exchange
from ropeway.serving.served_model import ServedModel

# Peers' fields that would change the answer, each with the values at which it does not.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "endianness": ("native", "little"),
    "truncation_direction": ("right", "Right"),
    "truncation_side": ("right",),
    "raw_scores": (False,),
    **dict.fromkeys(("normalize", "use_activation", "instruction", "task"), ()),
    **dict.fromkeys(("max_tokens_per_doc", "max_chunks_per_doc", "rank_fields"), ()),
}


def _text_of(document: object) -> object:
    return document.get("text") if isinstance(document, dict) else document


class EmbeddingBody(PoolingBody):
    input: Annotated[list[str | list[int]], PlainValidator(parse_inputs), TEXTS_SCHEMA]
    """A text or its token ids, or a list of up to 2,048 of these."""
    encoding_format: Literal["float", "base64"] = "float"
    """base64 is of little-endian float32."""
    dimensions: int | None = None
    """Keeps only so many of each vector's first values."""
    prompt_name: str | None = None
    """Which of the model's own prompts goes before each text, such as query."""


class RerankBody(PoolingBody):
    query: str
    """What the documents are scored against."""
    documents: Annotated[
        Items[Annotated[str, BeforeValidator(_text_of)]], Field(max_length=MAX_TEXTS)
    ]
    """Strings, or objects with a `text`."""
    top_n: Count = 0
    """Gives only so many of the best. 0 is all."""
    return_documents: bool = False
    """Adds each document's text to its score."""


def embed(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = EmbeddingBody.read(fields, **_NEUTRAL_VALUES)

    if not body.input:
        raise refusal("input", "must have at least one text")

    def write(result: PoolingResult) -> Json:
        as_text = body.encoding_format == "base64"
        vectors = result.vectors.astype("<f4", copy=False)
        values = [base64.b64encode(v).decode() if as_text else v.tolist() for v in vectors]
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(values)]
        return {"object": "list", "data": data, "model": model.name, "usage": _usage(result)}

    request = prepare_embedding(
        model.pipeline.model,
        body.input,
        prompt_name=body.prompt_name,
        dimensions=body.dimensions,
        **body.admit(model, caller),
    )
    return pooling_exchange(request, caller, write)


def rerank(model: ServedModel, fields: Json, caller: Caller) -> Exchange:
    body = RerankBody.read(fields, **_NEUTRAL_VALUES)

    def write(result: PoolingResult) -> Json:
        scores = result.vectors[:, 0]
        results: list[Json] = []
        for index in np.argsort(-scores, kind="stable")[: body.top_n or None].tolist():
            results.append({"index": index, "relevance_score": scores[index].item()})
            if body.return_documents:
                results[-1]["document"] = {"text": body.documents[index]}
        return {
            "id": f"rerank-{result.request_id}",
            "model": model.name,
            "results": results,
            "usage": _usage(result),
        }

    options = body.admit(model, caller)
    request = prepare_reranking(model.pipeline.model, body.query, body.documents, **options)
    return pooling_exchange(request, caller, write)


def _usage(result: PoolingResult) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), result.usage.prompt_tokens)
