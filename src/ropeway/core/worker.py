"""The one thread that drives a scheduler: plan, execute, commit."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Protocol, TypeVar

from ropeway.core.channel import Outbox
from ropeway.core.errors import EngineClosedError, ExecutionError, RopewayError

logger = logging.getLogger(__name__)

PlanT = TypeVar("PlanT")
OutcomeT = TypeVar("OutcomeT")
OutcomeT_contra = TypeVar("OutcomeT_contra", contravariant=True)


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
    last thing that the thread runs.
    """

    def __init__(
        self,
        scheduler: Scheduler[PlanT, OutcomeT],
        execute: Callable[[PlanT], OutcomeT],
        *,
        name: str,
        clean_up: Callable[[], None] = lambda: None,
    ) -> None:
        self._scheduler = scheduler
        self._execute = execute
        self._clean_up = clean_up
        self._condition = threading.Condition()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        """Whether it takes work. Inside `editing()`, this can't change."""
        return not self._stopped

    @contextmanager
    def editing(self) -> Iterator[float]:
        """Hold the scheduler's lock and give the time; then wake the worker and any readers."""
        with self._condition:
            yield time.monotonic()
            self._condition.notify()
            mail = self._scheduler.outbox.take()
        mail.deliver()

    def close(self) -> None:
        """End every request now, and the thread once the step that it is in returns."""
        self._stop(lambda: EngineClosedError("The engine was closed before the request ended."))
        if threading.current_thread() is not self._thread:
            self._thread.join()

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
            self._clean_up()

    def _loop(self) -> None:
        scheduler = self._scheduler
        executed: tuple[PlanT, OutcomeT] | None = None
        while True:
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
        if deadline is None:
            self._condition.wait()
        else:
            self._condition.wait(min(deadline - time.monotonic(), threading.TIMEOUT_MAX))
