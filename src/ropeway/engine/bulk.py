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
    """Each request's outcome, with at most `window` open. A slow one holds up only its place.

    An exception that ends it early is given `outcomes`: one for each request drawn so far.
    """
    if isinstance(requests, str):
        raise TypeError("generate() takes a list of prompts or requests, not one string.")
    outcomes: list[Outcome] = []
    open_handles: dict[int, GenerationHandle] = {}
    ended = SimpleQueue[int]()
    unfinished = RequestAbortedError("generate() was interrupted before the request ended.")

    def collect(index: int, timeout_s: float | None = None) -> None:
        # Ctrl-C may strike between any two lines, so the handle is let go last.
        try:
            outcomes[index] = open_handles[index].result(timeout_s)
        except RopewayError as error:
            outcomes[index] = error
        del open_handles[index]

    total = len(requests) if isinstance(requests, Sized) else None
    try:
        with progress_bar("Generating", total, enabled=progress) as advance:
            for index, given in enumerate(requests):
                outcomes.append(unfinished)
                request = GenerationRequest(given) if isinstance(given, str) else given
                try:
                    handle = submit(request, partial(open_handles.__setitem__, index))
                except RopewayError as error:
                    outcomes[index] = error
                    open_handles.pop(index, None)
                    advance()
                else:
                    handle.future.add_done_callback(partial(lambda i, _: ended.put(i), index))
                while len(open_handles) >= window or not ended.empty():
                    collect(ended.get())
                    advance()
            while open_handles:
                collect(ended.get())
                advance()
    except BaseException as error:  # interrupted, or the caller's iterator raised
        vars(error)["outcomes"] = outcomes
        error.add_note("What generate() had finished is in this exception's `outcomes`.")
        for handle in open_handles.values():
            handle.abort()
        for index in list(open_handles):  # Those that had finished unseen keep their results.
            with suppress(TimeoutError):
                collect(index, _DELIVERY_TIMEOUT_S)
        raise
    return outcomes


@contextmanager
def progress_bar(
    title: str, total: int | None, *, done: int = 0, enabled: bool = True
) -> Iterator[Callable[[], None]]:
    """A bar on stderr. Yields the function that counts one more."""
    if not enabled:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total, completed=done)
        yield lambda: bar.advance(task)
