"""The requests that the dashboard draws."""

import os
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import takewhile
from weakref import WeakKeyDictionary

from ropeway.engine.engine import InferenceEngine
from ropeway.engine.telemetry.activity import Phase, Trace
from ropeway.models.loading.summary import summarize
from ropeway.server.dashboard.routes import Poll
from ropeway.server.monitoring.request_log import summary
from ropeway.serving.entry import ModelRecord
from ropeway.serving.registry import ModelRegistry

WAITING_LANES = 32  # A full queue has a thousand, all alike, and the gauges count them.
_LOAD_IDS = WeakKeyDictionary[InferenceEngine, str]()  # Each load numbers its requests anew.
_READER = ThreadPoolExecutor(1, "ropeway-dashboard")


def timeline(
    registry: ModelRegistry, engines: Mapping[str, InferenceEngine], poll: Poll
) -> dict[str, object] | None:
    """Of the model that the page asks for, or else of one that is loaded, or else of the first."""
    names = list(dict.fromkeys(entry.spec.name for entry in registry))
    if not names:
        return None
    name = poll.model if poll.model in names else next(iter(list(engines)), names[0])
    models = [_model(registry.records[each], engines.get(each)) for each in names]
    choice = {"model": name, "models": models}
    if engine := engines.get(name):
        return _requests(engine, poll) | choice
    return choice | {
        "cursor": 0,
        "state": "unloaded",
        "max_in_flight": registry.records[name].spec.settings.max_in_flight,
        "unlisted_count": 0,
        "requests": [],
    }


def _model(record: ModelRecord, engine: InferenceEngine | None) -> dict[str, object]:
    return {
        "name": record.spec.name,
        "adapters": record.spec.adapter_names,
        "is_loaded": engine is not None,
        "has_failed": record.failure is not None,
        "task": record.task or _unloaded_task(record),
        "has_chat_template": not engine or bool(engine.model.tokenizer.chat_template),
    }


def _unloaded_task(record: ModelRecord) -> str:
    """Until its files have been read, or if they can't be, a model is taken to generate."""
    task = _read_task(os.fspath(record.spec.settings.model), record.spec.settings.quantize)
    return task.result() if task.done() and not task.exception() else "generation"


@cache
def _read_task(model: str, quantize: str | None) -> Future[str]:
    return _READER.submit(lambda: summarize(model, quantize).task)


def _requests(engine: InferenceEngine, poll: Poll) -> dict[str, object]:
    """The open requests, and those that have ended since the `cursor` that was `after`."""
    after, caller_id = poll.after, poll.caller_id
    open_traces = list(engine.activity.open_traces.values())
    ended = list(engine.activity.ended_traces)
    cursor = ended[-1].end_number if ended else 0
    if after > cursor:  # The page outlived another server on this port.
        after = 0
    unlisted = [trace for trace in open_traces if trace.phase is Phase.WAITING][WAITING_LANES:]
    unlisted = [trace for trace in unlisted if trace.request_id != poll.chat_request_id]
    shown = set(open_traces).difference(unlisted)
    shown.update(takewhile(lambda trace: trace.end_number > after, reversed(ended)))
    now = time.monotonic()
    return {
        "cursor": cursor,
        "state": "live" if engine.is_accepting else "draining" if engine.is_alive else "stopped",
        "max_in_flight": engine.max_in_flight,
        "load_id": _LOAD_IDS.setdefault(engine, os.urandom(8).hex()),
        "unlisted_count": len(unlisted),
        "requests": [_lane(engine.activity.so_far(trace, now), caller_id) for trace in shown],
    }


def _lane(trace: Trace, caller_id: str | None) -> dict[str, object]:
    """Of another caller's request, only what draws it: its id and token counts are theirs."""
    details = summary(trace)
    if is_foreign := trace.caller != caller_id:
        details = {name: details[name] for name in ("priority", "outcome", "total_ms")}
        details["id"] = f"other-{trace.number}"
    return details | {
        "is_foreign": is_foreign,
        "number": trace.number,
        "arrived_s": trace.arrived_s,
        "ended_s": trace.ended_s,
        "changes": trace.changes,
    }
