"""Feeds many requests to the engine, a few at a time, and collects their outcomes in order."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

from ropeway.core.errors import RequestAbortedError, RopewayError
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.backend import GenerationHandle

Submit = Callable[[GenerationRequest, Callable[[GenerationHandle], object]], GenerationHandle]
Outcome = GenerationResult | RopewayError

# An ended request's outcome arrives at once, unless Ctrl-C struck the thread that was bringing it.
_DELIVERY_TIMEOUT_S = 1.0


def generate_in_bulk(
    requests: Iterable[GenerationRequest | str], submit: Submit, *, window: int, progress: bool
) -> list[Outcome]:
    """An exception that ends it early is given `outcomes`: one for each request drawn so far."""
    if isinstance(requests, str):
        raise TypeError("generate() takes a list of prompts or requests, not one string.")
    total = len(requests) if isinstance(requests, Sized) else None
    run = _BulkRun(submit)
    try:
        with _progress_bar(total, enabled=progress) as advance:
            for _ in run.completions(requests, window):
                advance()
    except BaseException as error:  # interrupted, or the caller's iterator raised
        vars(error)["outcomes"] = run.outcomes
        error.add_note("What generate() had finished is in this exception's `outcomes`.")
        run.abort()
        raise
    return run.outcomes


class _BulkRun:
    """The state of one call. Ctrl-C may strike between any two lines, so a request's outcome is
    recorded before its handle is let go."""

    def __init__(self, submit: Submit) -> None:
        self.outcomes: list[Outcome] = []
        self._submit = submit
        self._open_handles: dict[int, GenerationHandle] = {}
        self._ended = SimpleQueue[int]()

    def completions(
        self, requests: Iterable[GenerationRequest | str], window: int
    ) -> Iterator[None]:
        """Yields as each ends, with at most `window` open. A slow one holds up only its place."""
        unfinished = RequestAbortedError("generate() was interrupted before the request ended.")
        for index, given in enumerate(requests):
            self.outcomes.append(unfinished)
            request = GenerationRequest(given) if isinstance(given, str) else given
            try:
                handle = self._submit(request, partial(self._open_handles.__setitem__, index))
            except RopewayError as error:
                self.outcomes[index] = error
                self._open_handles.pop(index, None)
                yield
            else:
                handle.future.add_done_callback(partial(self._on_ended, index))
            while len(self._open_handles) >= window or not self._ended.empty():
                self._collect(self._ended.get())
                yield
        while self._open_handles:
            self._collect(self._ended.get())
            yield

    def abort(self) -> None:
        """Ends the open requests. Those that had finished unseen keep their results."""
        for handle in self._open_handles.values():
            handle.abort()
        for index in list(self._open_handles):
            with suppress(TimeoutError):
                self._collect(index, _DELIVERY_TIMEOUT_S)

    def _on_ended(self, index: int, _: object) -> None:
        self._ended.put(index)

    def _collect(self, index: int, timeout_s: float | None = None) -> None:
        try:
            self.outcomes[index] = self._open_handles[index].result(timeout_s)
        except RopewayError as error:
            self.outcomes[index] = error
        del self._open_handles[index]


@contextmanager
def _progress_bar(total: int | None, *, enabled: bool) -> Iterator[Callable[[], None]]:
    if not enabled:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Generating", total=total)
        yield lambda: bar.advance(task)
