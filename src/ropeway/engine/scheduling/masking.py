"""Grammar masks, computed on other threads so that a tick waits for them only briefly."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from ropeway.engine.request_state import RequestState

if TYPE_CHECKING:
    from ropeway.text.grammar.matcher import Masks

_WAIT_S = 0.004
_WAIT_PER_REQUEST_S = 0.001
_SLOW_MASK_S = 0.005
_QUICK_THREADS = 4
_SLOW_NICENESS = 10


class Masker:
    """Two pools of threads that make masks. Timing decides when a request runs, never its tokens.

    A request whose last mask was slow is not waited for, and its next is made on `slow`. `on_ready`
    is called, on any thread, when a request that was left out can run again.
    """

    def __init__(
        self,
        on_ready: Callable[[], None],
        quick: Executor | None = None,
        slow: Executor | None = None,
    ) -> None:
        self._on_ready = on_ready
        self._quick = quick or ThreadPoolExecutor(_QUICK_THREADS, "ropeway-masks")
        self._slow = slow or ThreadPoolExecutor(1, "ropeway-slow-masks", _yield_to_the_model)

    def next_masks(self, reqs: Mapping[int, tuple[RequestState, int]]) -> dict[int, "Masks"]:
        """For each request, with its room for forced tokens, if they are ready in time."""
        awaited = []
        for req, room in reqs.values():
            if req.masks is None:
                is_slow = req.has_slow_grammar
                req.masks = (self._slow if is_slow else self._quick).submit(_advance, req, room)
                awaited += [] if is_slow else [req.masks]
        _wait_briefly(awaited)
        ready = {}
        for index, (req, room) in reqs.items():
            assert req.masks
            if req.masks.done():
                ready[index], req.masks = req.masks.result().cut(room), None
            else:
                req.masks.add_done_callback(lambda _: self._on_ready())
        return ready

    def masks_along(
        self, guesses: Mapping[int, tuple[RequestState, Sequence[int]]]
    ) -> dict[int, "Masks"]:
        """For the guesses that are checked in time. The others' requests go without."""
        futures = {
            index: self._quick.submit(req.work.grammar.masks_along(token_ids))
            for index, (req, token_ids) in guesses.items()
            if req.work.grammar and not req.has_slow_grammar
        }
        _wait_briefly(list(futures.values()))
        return {
            index: future.result()
            for index, future in futures.items()
            if not future.cancel() and future.done()
        }

    def close(self) -> None:
        for threads in (self._quick, self._slow):
            threads.shutdown(wait=False, cancel_futures=True)


def _advance(req: RequestState, room: int) -> "Masks":
    assert req.work.grammar
    started_s = time.thread_time()
    masks = req.work.grammar.advance(req.work.token_ids, room)
    req.has_slow_grammar = time.thread_time() - started_s > _SLOW_MASK_S * len(masks.masks)
    return masks


def _wait_briefly(futures: Sequence[Future["Masks"]]) -> None:
    if futures:
        wait(futures, _WAIT_S + _WAIT_PER_REQUEST_S * len(futures))


def _yield_to_the_model() -> None:
    if sys.platform == "linux":  # elsewhere, niceness belongs to the whole process
        thread = threading.get_native_id()
        niceness = os.getpriority(os.PRIO_PROCESS, thread) + _SLOW_NICENESS
        os.setpriority(os.PRIO_PROCESS, thread, niceness)
