"""Lets slow work on a thread, such as a load, be called off between its steps."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

_Result = TypeVar("_Result")
_cancelled = ContextVar[Event | None]("cancelled", default=None)


def run_until(cancelled: Event, work: Callable[[], _Result]) -> _Result:
    """Once the event is set, the next `raise_if_cancelled` within `work` raises."""
    token = _cancelled.set(cancelled)
    try:
        return work()
    finally:
        _cancelled.reset(token)


def raise_if_cancelled() -> None:
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise CancelledError
