"""Computes grammars' masks on other threads, so that a tick waits for them only briefly."""

import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

from ropeway.engine.job import Job

if TYPE_CHECKING:
    from ropeway.text.grammar.matcher import Masks

_WAIT_S = 0.004
_WAIT_PER_JOB_S = 0.001
_SLOW_MASK_S = 0.005
_QUICK_THREADS = 4
_SLOW_NICENESS = 10


class Masker:
    """Timing decides in which tick a job runs, and how many guesses it gets: never its tokens.

    A job whose last mask was slow is not waited for, and its next is made on `slow`.
    """

    def __init__(self, quick: Executor | None = None, slow: Executor | None = None) -> None:
        self._quick = quick or ThreadPoolExecutor(_QUICK_THREADS, "ropeway-masks")
        self._slow = slow or ThreadPoolExecutor(1, "ropeway-slow-masks", _yield_to_the_model)
        self.on_ready: Callable[[], None] = lambda: None
        """Called, on any thread, when a job that was left out can run again."""

    def next_masks(self, jobs: Mapping[int, tuple[Job, int]]) -> dict[int, "Masks"]:
        """For each job, with its room for forced tokens, if they are ready in time."""
        awaited = []
        for job, room in jobs.values():
            if job.masks is None:
                is_slow = job.has_slow_grammar
                job.masks = (self._slow if is_slow else self._quick).submit(_advance, job, room)
                awaited += [] if is_slow else [job.masks]
        _wait_briefly(awaited)
        ready = {}
        for index, (job, room) in jobs.items():
            assert job.masks
            if job.masks.done():
                ready[index], job.masks = job.masks.result().cut(room), None
            else:
                job.masks.add_done_callback(lambda _: self.on_ready())
        return ready

    def masks_along(self, guesses: Mapping[int, tuple[Job, Sequence[int]]]) -> dict[int, "Masks"]:
        """For the guesses that are checked in time. The others' jobs go without."""
        futures = {
            index: self._quick.submit(job.work.grammar.masks_along(token_ids))
            for index, (job, token_ids) in guesses.items()
            if job.work.grammar and not job.has_slow_grammar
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


def _advance(job: Job, room: int) -> "Masks":
    assert job.work.grammar
    started_s = time.thread_time()
    masks = job.work.grammar.advance(job.work.token_ids, room)
    job.has_slow_grammar = time.thread_time() - started_s > _SLOW_MASK_S * len(masks.masks)
    return masks


def _wait_briefly(futures: Sequence[Future["Masks"]]) -> None:
    if futures:
        wait(futures, _WAIT_S + _WAIT_PER_JOB_S * len(futures))


def _yield_to_the_model() -> None:
    if sys.platform == "linux":  # elsewhere, niceness belongs to the whole process
        thread = threading.get_native_id()
        niceness = os.getpriority(os.PRIO_PROCESS, thread) + _SLOW_NICENESS
        os.setpriority(os.PRIO_PROCESS, thread, niceness)
