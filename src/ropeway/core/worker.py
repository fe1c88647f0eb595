"""The one thread that drives a scheduler: plan, execute, commit."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from ropeway.core.channel import Outbox
from ropeway.core.errors import EngineClosedError, ExecutionError, RopewayError
from ropeway.core.fork import ForkGuard

logger = logging.getLogger(__name__)

PlanT = TypeVar("PlanT")
OutcomeT = TypeVar("OutcomeT")
OutcomeT_contra = TypeVar("OutcomeT_contra", contravariant=True)

# Time is counted in looks, so that a process that was suspended for a while is not found stuck.
_WATCHDOG_LOOKS = 8


class Scheduler(Protocol[PlanT, OutcomeT_contra]):
    """Decides what runs. It owns no thread, lock or clock: `now` is seconds on the caller's."""

    outbox: Outbox

    def plan(self, now: float) -> PlanT | None:
        """The next thing to execute, or None to sleep until something changes."""

    def commit(self, plan: PlanT, outcome: OutcomeT_contra, now: float) -> None:
        """Apply what executing a plan gave. Plans are committed in the order they were made."""

    def next_deadline(self) -> float | None:
        """When to plan again even if nothing has changed."""

    def fail_all(self, make_error: Callable[[], RopewayError], now: float) -> None:
        """End every request."""


class Worker(Generic[PlanT, OutcomeT]):
    """Runs a scheduler under a lock, and `execute` outside it.

    `execute` reports a model's failure in its outcome. Whatever escapes it or the scheduler is a
    bug, which ends the worker and every request so that nobody waits for ever. `clean_up` is the
    last thing that the thread runs. A turn of the loop that outlasts `stuck_after_s`, if that is
    above 0, ends every request too.
    """

    def __init__(
        self,
        scheduler: Scheduler[PlanT, OutcomeT],
        execute: Callable[[PlanT], OutcomeT],
        *,
        name: str,
        clean_up: Callable[[], None] = lambda: None,
        stuck_after_s: float = 0.0,
    ) -> None:
        self._scheduler = scheduler
        self._execute = execute
        self._clean_up = clean_up
        self.fork_guard = ForkGuard("engine")
        self._condition = threading.Condition()
        self._stopped = False
        self._turn_count = 0
        self._is_asleep = False
        self._is_over = threading.Event()
        """The thread has ended, or is not worth waiting for."""
        self._is_stuck = False
        self._threads = [threading.Thread(target=self._run, name=name, daemon=True)]
        if stuck_after_s > 0:
            self._threads.append(
                threading.Thread(
                    target=self._watch, args=[stuck_after_s], name=f"{name}-watchdog", daemon=True
                )
            )
        for thread in self._threads:
            thread.start()

    @property
    def is_alive(self) -> bool:
        """Whether it takes work. Inside `editing()`, only getting stuck changes this."""
        return not (self._stopped or self.fork_guard.is_forked)

    @contextmanager
    def editing(self) -> Iterator[float]:
        """Hold the scheduler's lock and give the time; then wake the worker and any readers."""
        self.fork_guard.check()
        with self._condition:
            yield time.monotonic()
            self._condition.notify()
            mail = self._scheduler.outbox.take()
        mail.deliver()

    def wake(self) -> None:
        """Have it plan again: something that the scheduler waits for has happened."""
        with self._condition:
            self._condition.notify()

    def close(self) -> None:
        """End every request now, and the thread once the step that it is in returns."""
        if self._is_stuck or self.fork_guard.is_forked:
            return
        self._stop(lambda: EngineClosedError("The engine was closed before the request ended."))
        if threading.current_thread() not in self._threads:
            self._is_over.wait()
            for thread in () if self._is_stuck else self._threads:
                thread.join()

    def _stop(self, make_error: Callable[[], RopewayError]) -> None:
        with self.editing() as now:
            self._stopped = True
            self._scheduler.fail_all(make_error, now)

    def _run(self) -> None:
        try:
            self._loop()
        except BaseException as error:
            logger.exception("The worker has stopped")
            cause = error
            self._stop(lambda: ExecutionError.caused_by(cause, "The worker has stopped"))
        finally:
            try:
                self._clean_up()
            finally:
                self._is_over.set()

    def _watch(self, stuck_after_s: float) -> None:
        interval_s = min(stuck_after_s / _WATCHDOG_LOOKS, threading.TIMEOUT_MAX)
        seen_turn, looks = -1, 0
        while looks < _WATCHDOG_LOOKS:
            if self._is_over.wait(interval_s):
                return
            is_same_turn = self._turn_count == seen_turn and not self._is_asleep
            seen_turn, looks = self._turn_count, looks + 1 if is_same_turn else 0
        message = f"The worker is stuck: one step has run for over {stuck_after_s:g} s."
        logger.error(message)
        self._stopped = self._is_stuck = True  # before the lock, which it may be stuck with
        self._is_over.set()
        self._stop(lambda: ExecutionError(message))

    def _loop(self) -> None:
        scheduler = self._scheduler
        executed: tuple[PlanT, OutcomeT] | None = None
        while True:
            self._turn_count += 1
            with self._condition:
                if executed:
                    scheduler.commit(*executed, time.monotonic())
                    executed = None
                if self._stopped:
                    return
                plan = scheduler.plan(time.monotonic())
                if plan is None and not scheduler.outbox.changed:
                    self._sleep_until(scheduler.next_deadline())
                    continue
                mail = scheduler.outbox.take()
            # Readers are woken only now, so that they take the GIL while the model runs without it.
            mail.deliver()
            del mail  # or a sleeping worker would keep the last requests, and their engine, alive
            if plan is not None:
                executed = plan, self._execute(plan)

    def _sleep_until(self, deadline: float | None) -> None:
        self._is_asleep = True
        if deadline is None:
            self._condition.wait()
        else:
            self._condition.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
        self._is_asleep = False
