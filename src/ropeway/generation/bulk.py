"""Feeds many requests to the engine, a few at a time, and collects their outcomes in order."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from queue import SimpleQueue

from ropeway.core.errors import RopewayError
from ropeway.core.handle import RequestHandle
from ropeway.core.request import GenerationRequest
from ropeway.core.results import GenerationResult, TokenChunk

GenerationHandle = RequestHandle[TokenChunk, GenerationResult]
Submit = Callable[[GenerationRequest], GenerationHandle]
Outcome = GenerationResult | RopewayError


def generate_in_bulk(
    requests: Iterable[GenerationRequest | str], submit: Submit, *, window: int, progress: bool
) -> list[Outcome]:
    if isinstance(requests, str):
        raise TypeError("generate() takes a list of prompts or requests, not one string.")
    outcomes: dict[int, Outcome] = {}
    total = len(requests) if isinstance(requests, Sized) else None
    open_handles: dict[int, GenerationHandle] = {}
    try:
        with _progress_bar(total, enabled=progress) as advance:
            for index, outcome in _as_completed(requests, submit, window, open_handles):
                outcomes[index] = outcome
                advance()
    finally:  # interrupted, or the caller's iterator raised
        for handle in open_handles.values():
            handle.abort()
    return [outcomes[index] for index in range(len(outcomes))]


def _as_completed(
    requests: Iterable[GenerationRequest | str],
    submit: Submit,
    window: int,
    open_handles: dict[int, GenerationHandle],
) -> Iterator[tuple[int, Outcome]]:
    """Keeps at most `window` handles open. A slow request holds up only its own place."""
    ended = SimpleQueue[int]()

    def start(index: int, request: GenerationRequest) -> None:
        open_handles[index] = handle = submit(request)
        handle.future.add_done_callback(lambda _: ended.put(index))

    def next_ended() -> tuple[int, Outcome]:
        index = ended.get()
        try:
            return index, open_handles.pop(index).result()
        except RopewayError as error:
            return index, error

    for index, request in enumerate(requests):
        try:
            start(index, GenerationRequest(request) if isinstance(request, str) else request)
        except RopewayError as error:
            yield index, error
        while len(open_handles) >= window or not ended.empty():
            yield next_ended()
    while open_handles:
        yield next_ended()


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
