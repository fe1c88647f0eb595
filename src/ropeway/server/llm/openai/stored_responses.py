"""Reads and deletes stored responses, and puts them in the place of references to them."""

from collections.abc import Mapping
from typing import Annotated, Literal

import orjson
from pydantic import BaseModel, Field

from ropeway.chat.conversation import Json
from ropeway.core.errors import refusal
from ropeway.server.access import Caller
from ropeway.server.errors import PreviousResponseNotFoundError, ResponseNotFoundError
from ropeway.server.http.json_io import MAX_BODY_BYTES, validate
from ropeway.server.llm.body_size import MAX_BYTES_WITH_IMAGES, image_bytes
from ropeway.server.llm.openai.response_items import listed
from ropeway.server.llm.openai.response_writer import response_id_of_item
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.response_store import MAX_AGE_DAYS, ResponseStore, StoredResponse
from ropeway.serving.served_model import ServedModel

MAX_ITEM_REFERENCES = 4096  # Each may be a read from the disk.


class Page(BaseModel):
    after: str | None = None
    """The id of the last item of the page before."""
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    """Most items on the page."""
    order: Literal["asc", "desc"] = "desc"
    """asc is oldest first."""


def retrieve(registry: ModelRegistry, response_id: str, caller: Caller) -> Json:
    if not (stored := registry.responses.get(caller.id, response_id)):
        raise _not_found(registry.responses, response_id)
    return stored["response"]


def delete(registry: ModelRegistry, response_id: str, caller: Caller) -> Json:
    stored = registry.responses.get(caller.id, response_id)
    if not registry.responses.delete(caller.id, response_id):
        raise _not_found(registry.responses, response_id)
    if stored:
        for backend in registry.backends:
            backend.release_prompt_cache(response_id, caller.salted(stored["cache_salt"]))
    return {"id": response_id, "object": "response", "deleted": True}


def input_items(
    registry: ModelRegistry, response_id: str, caller: Caller, query: Mapping[str, str]
) -> Json:
    """A page of the items that a response answers, those of earlier turns included."""
    page = validate(Page, dict(query))
    output = retrieve(registry, response_id, caller)["output"]
    if (items := registry.responses.history(caller.id, response_id)) is None:
        raise ResponseNotFoundError("An earlier turn's record is damaged.")
    by_id: dict[str, Json] = {}
    for index, item in enumerate(items[: len(items) - len(output)]):
        own_id = item.get("id")
        is_usable = isinstance(own_id, str) and own_id not in by_id
        by_id[own_id if is_usable else f"in_{response_id.removeprefix('resp_')}_{index}"] = item
    ids = list(by_id if page.order == "asc" else reversed(by_id))
    if page.after is not None:
        if page.after not in by_id:
            raise refusal("after", "is not the id of one of this response's input items")
        ids = ids[ids.index(page.after) + 1 :]
    shown = ids[: page.limit]
    return {
        "object": "list",
        "data": [listed(by_id[item_id], item_id) for item_id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": len(ids) > len(shown),
    }


def history(model: ServedModel, response_id: str | None, caller: Caller) -> list[object]:
    """The items of the conversation that ends in this response."""
    if response_id is None:
        return []
    items = model.responses.history(caller.id, response_id) if model.responses else None
    if items is None:
        is_damaged = _find(model, response_id, caller) is not None
        reason = (
            "An earlier turn's record is damaged." if is_damaged else _lifetime(model.responses)
        )
        message = f"Previous response with id {response_id[:80]!r} not found. {reason}"
        raise PreviousResponseNotFoundError(message, "previous_response_id")
    size_bytes = len(orjson.dumps(items))  # The context bounds only what a template shows.
    if size_bytes > min(MAX_BODY_BYTES + image_bytes(items), MAX_BYTES_WITH_IMAGES):
        limit = f"{MAX_BODY_BYTES >> 20} MiB, or {MAX_BYTES_WITH_IMAGES >> 20} with its images"
        raise refusal(
            "previous_response_id", f"continues a conversation that is larger than {limit}"
        )
    return items


def dereferenced(model: ServedModel, items: list[object], caller: Caller) -> list[object]:
    """The items, with each reference replaced by the stored output item that it names."""
    item_ids = {index: id_ for index, item in enumerate(items) if (id_ := _reference_in(item))}
    if len(item_ids) > MAX_ITEM_REFERENCES:
        raise refusal("input", f"has more than {MAX_ITEM_REFERENCES} references to items")
    found: dict[str, Json] = {}
    named: set[str] = set()
    for index, item_id in item_ids.items():
        if item_id in named:  # Or a small body could stand for gigabytes.
            raise refusal(f"input[{index}]", "refers to an item a second time")
        named.add(item_id)
        if item_id not in found and (stored := _find(model, response_id_of_item(item_id), caller)):
            found |= {item["id"]: item for item in stored["response"]["output"]}
        if item_id not in found:
            raise refusal(f"input[{index}]", f"refers to {item_id[:80]!r}, which is not stored")
    return [found[item_ids[i]] if i in item_ids else item for i, item in enumerate(items)]


def _reference_in(item: object) -> str | None:
    match item:
        case {"type": "item_reference", "id": str(item_id)}:
            return item_id
        case {"id": str(item_id), **rest} if not any(rest.values()):  # Its type is optional.
            return item_id
    return None


def _find(model: ServedModel, response_id: str, caller: Caller) -> StoredResponse | None:
    return model.responses.get(caller.id, response_id) if model.responses else None


def _not_found(store: ResponseStore, response_id: str) -> ResponseNotFoundError:
    message = f"Response with id {response_id[:80]!r} not found. {_lifetime(store)}"
    return ResponseNotFoundError(message)


def _lifetime(store: ResponseStore | None) -> str:
    if not store:
        return "No responses are stored here."
    lifetime = f"A stored response is kept until it is deleted or is {MAX_AGE_DAYS} days old"
    if store.outlasts_process:
        return f"{lifetime}."
    return f"{lifetime}, or until this server, which has no --state-dir, stops."
