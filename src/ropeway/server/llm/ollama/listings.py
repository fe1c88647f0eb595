"""`/api/tags`, `/api/ps` and `/api/show`. None of them loads a model."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from starlette.requests import Request

from ropeway.chat.capabilities import capabilities
from ropeway.chat.conversation import Json
from ropeway.compute.cpu.weight_cache import cache_folder
from ropeway.core.errors import ModelLoadError, refusal
from ropeway.models.loading.generation_config import read_generation_defaults
from ropeway.models.loading.opening import local_path
from ropeway.models.loading.summary import summarize
from ropeway.server.http.json_io import parse_body
from ropeway.server.http.request_body import read_body
from ropeway.server.http.request_budget import Lease, RequestBudget
from ropeway.serving.engine_loader import hiding_folders
from ropeway.serving.entry import ModelEntry
from ropeway.serving.registry import ModelRegistry

_FOR_EVER_S = 200 * 365 * 86_400  # The field is a date. Ollama's, too, is centuries away.
_MAX_SHOW_BYTES = 64 << 10


async def tags(registry: ModelRegistry, request: Request) -> Json:
    await registry.refresh()
    entries = list(registry)
    return {"models": await asyncio.to_thread(lambda: list(map(_listing, entries)))}


async def ps(registry: ModelRegistry, request: Request) -> Json:
    models = []
    for entry in registry:
        if (running := entry.running) and entry.name == entry.spec.name:
            left = timedelta(seconds=min(registry.expires_in_s(entry), _FOR_EVER_S))
            state = {
                "size": running.memory_bytes,
                "size_vram": running.memory_bytes if entry.spec.settings.device == "cuda" else 0,
                "expires_at": datetime.now(UTC) + left,
                "context_length": entry.max_model_len,
            }
            models.append(await asyncio.to_thread(_listing, entry) | state)
    return {"models": models}


async def show(registry: ModelRegistry, request: Request) -> Json:
    with Lease(RequestBudget.of_this_loop()) as lease:
        headers = dict(request.scope["headers"])
        fields = parse_body(await read_body(request.receive, headers, _MAX_SHOW_BYTES, lease))
    name = fields.get("model") or fields.get("name")  # The field's older name.
    if not (name and isinstance(name, str)):
        raise refusal("model", "must be the name of a model")
    await registry.refresh()
    entry = registry.find(name)
    with hiding_folders(entry.spec):
        return await asyncio.to_thread(_description, entry)


def _description(entry: ModelEntry) -> Json:
    if running := entry.running:
        model = running.pipeline.model
        tokenizer, task, defaults = model.tokenizer, model.task, model.generation_defaults
        processor = model.image_processor
    else:
        summary = summarize(entry.spec.settings.model, entry.spec.settings.quantize)
        tokenizer, task = summary.checkpoint.read_tokenizer(), summary.task
        defaults = read_generation_defaults(summary.checkpoint, None, 0)
        processor = summary.image_processor(tokenizer)
    listing = _listing(entry)
    details = listing["details"]
    family, context_tokens = details["family"], details["context_length"]
    parameters = {"num_ctx": context_tokens, **defaults.sampling, **entry.spec.sampling}
    lines = "\n".join(f"{name} {value}" for name, value in parameters.items())
    return {
        "modified_at": listing["modified_at"],
        "details": details,
        "capabilities": capabilities(tokenizer, task, processor),
        "template": tokenizer.chat_template or "",
        "parameters": lines.replace("repetition_penalty", "repeat_penalty"),
        "model_info": {
            "general.architecture": family,
            "general.basename": entry.name.rpartition("/")[2],
            "general.parameter_count": details["parameter_count"],
            f"{family}.context_length": context_tokens,
            f"{family}.embedding_length": details["embedding_length"],
        },
    }


def _listing(entry: ModelEntry) -> Json:
    """A model whose files cannot be read here, as those on a replica's machine, has blanks."""
    settings = entry.spec.settings
    files: Json = {"modified_at": datetime.fromtimestamp(entry.created_s, UTC), "size": 0}
    details: Json = dict.fromkeys(("parent_model", "format", "family", "parameter_size"), "")
    details |= dict.fromkeys(("context_length", "embedding_length", "parameter_count"), 0)
    details |= {"families": [], "quantization_level": settings.quantize or settings.dtype}
    with suppress(ModelLoadError, OSError):
        places = filter(None, (local_path(settings.model), cache_folder()))
        version = tuple(path.stat().st_mtime_ns for path in places if path.exists())
        files, known = _read_files(settings.name, settings.quantize, version)
        details |= known
    details["context_length"] = entry.max_model_len or details["context_length"]
    name = entry.name if ":" in entry.name else f"{entry.name}:latest"
    return {"name": name, "model": name, "digest": "", **files, "details": details}


@lru_cache(maxsize=256)
def _read_files(model: str, quantize: str | None, version: object) -> tuple[Json, Json]:
    """Cached for each `version` of the files: desktop programs poll, and GGUF is slow to read."""
    summary = summarize(model, quantize)
    modified_at = datetime.fromtimestamp(summary.modified_s, UTC)
    details = {
        "format": "gguf" if summary.checkpoint.path.is_file() else "safetensors",
        "family": summary.family,
        "families": [summary.family],
        "parameter_size": summary.parameter_size,
        "parameter_count": summary.parameter_count,
        "context_length": summary.context_tokens,
        "embedding_length": summary.hidden_size,
    }
    if summary.quantization:
        details["quantization_level"] = summary.quantization
    files = {"modified_at": modified_at, "size": summary.size_bytes, "digest": summary.digest}
    return files, details
