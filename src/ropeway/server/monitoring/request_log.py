"""One line of JSON for each request, which says where its time went and holds none of its text."""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from queue import SimpleQueue
from threading import Event, Thread
from typing import TYPE_CHECKING

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from ropeway.server.dashboard.chats import note_if_chat
from ropeway.server.errors import public_message, status_and_code

if TYPE_CHECKING:
    from ropeway.engine.telemetry.activity import Activity, Trace

logger = logging.getLogger("ropeway.requests")

MAX_UNWRITTEN_LINES = 4096
_FLUSH_AT_SHUTDOWN_S = 2
_GATHER_S = 0.2  # Waking for each line would cost more than writing it.
_MAX_PATH_CHARACTERS = 100
_MAX_REASON_CHARACTERS = 300
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*\1?""", re.DOTALL)
_QUOTATION_STARTS = re.compile(r"(?<!`): |\n")
_REQUEST_ID = "ropeway.request_id"


@contextmanager
def request_log(activity: "Activity", model_name: str) -> Iterator[None]:
    """Logs the requests that end meanwhile, from a thread: a stalled log must not stall a tick."""
    unwritten: SimpleQueue[Trace | None] = SimpleQueue()
    is_closing = Event()
    dropped_count = 0

    def enqueue(trace: "Trace") -> None:
        nonlocal dropped_count
        if unwritten.qsize() < MAX_UNWRITTEN_LINES:
            unwritten.put(trace)
        else:
            dropped_count += 1

    def write_lines() -> None:
        reported_count = 0
        while trace := unwritten.get():
            origin = {"model": model_name, "caller": trace.caller}
            _write(time.monotonic() - trace.arrived_s, origin | summary(trace))
            if lost := dropped_count - reported_count:
                logger.warning("The log fell behind, and %d requests have no line", lost)
                reported_count += lost
            if unwritten.empty():
                is_closing.wait(_GATHER_S)

    writer = Thread(target=write_lines, name="ropeway-log", daemon=True)
    writer.start()
    try:
        with activity.subscribed(enqueue):
            yield
    finally:
        unwritten.put(None)
        is_closing.set()
        writer.join(_FLUSH_AT_SHUTDOWN_S)


def note_submitted(scope: Scope, request_id: str) -> None:
    """From here on the engine's record gives this HTTP request its line, whatever becomes of it."""
    scope[_REQUEST_ID] = request_id
    note_if_chat(scope, request_id)


def id_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """The id that the log and the dashboard show, where each dialect's client looks for it."""
    if _REQUEST_ID not in scope:
        return []
    return [(name, scope[_REQUEST_ID].encode()) for name in (b"x-request-id", b"request-id")]


def log_refusal(scope: Scope, error: Exception) -> None:
    """Logs a request that never reached the engine."""
    if _REQUEST_ID in scope or isinstance(error, ClientDisconnect):
        return
    status, code = status_and_code(error)
    path = scope["path"][:_MAX_PATH_CHARACTERS]
    _write(
        0,
        {
            "outcome": "refused",
            "status": status,
            "code": code,
            "path": path,
            "reason": _reason(error),
        },
    )


def _reason(error: Exception) -> str:
    """The message without what may be the request's text: in quotes, or after a colon."""
    message = public_message(error)[:_MAX_REASON_CHARACTERS]
    if isinstance(error, HTTPException):  # It tells of the path or a header.
        return message
    return _QUOTATION_STARTS.split(_QUOTED.sub("'...'", message), maxsplit=1)[0]


def summary(trace: "Trace") -> dict[str, object]:
    first_token_s, mean_batch = trace.first_token_s, trace.mean_batch
    return {
        "id": trace.request_id,
        "priority": trace.priority.name.lower(),
        "outcome": trace.outcome,
        "prompt_tokens": trace.prompt_tokens,
        "cached_tokens": trace.cached_tokens,
        "completion_tokens": trace.completion_tokens,
        "total_ms": _ms(sum(trace.spent_s.values())),
        **{f"{phase}_ms": _ms(spent_s) for phase, spent_s in trace.spent_s.items()},
        "first_token_ms": None if first_token_s is None else _ms(first_token_s - trace.arrived_s),
        "longest_gap_ms": _ms(trace.longest_gap_s),
        "batch_full_ms": _ms(trace.batch_full_s),
        "prefill_shared_ms": _ms(trace.prefill_shared_s),
        "decode_shared_ms": _ms(trace.decode_shared_s),
        "queued_on_arrival": trace.queued_on_arrival,
        "mean_batch": mean_batch and round(mean_batch, 1),
        "preemptions": trace.preemptions,
    }


def _write(age_s: float, fields: dict[str, object]) -> None:
    arrived = datetime.fromtimestamp(time.time() - age_s, UTC).isoformat(timespec="milliseconds")
    # As ASCII, so that no character of a path can end the line or drive a terminal.
    logger.info("request %s", json.dumps({"arrived": arrived} | fields, separators=(",", ":")))


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 1)
