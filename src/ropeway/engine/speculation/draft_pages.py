"""A draft model's KV pages. Only the thread that runs ticks touches them."""

from collections.abc import Sequence
from typing import Any

from ropeway.compute.step_executor import StepExecutor
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.speculation.draft import DraftHistory


class DraftPages:
    """Hands out rows: a page of every cache group, kept whatever the group's window.

    `hashes` are a request's own, so what the draft model read for one request serves the next.
    """

    def __init__(self, executor: StepExecutor[Any]) -> None:
        self._page_tokens = executor.page_tokens
        self._group_count = len(executor.cache_windows)
        self._pool = PagePool(executor.page_count // self._group_count)
        self._rows_of: dict[DraftHistory, list[int]] = {}

    def release_stopped(self) -> None:
        for history in [history for history in self._rows_of if history.is_over]:
            self._pool.release(self._rows_of.pop(history))

    def skip_read(self, history: DraftHistory, hashes: Sequence[bytes]) -> None:
        rows = self._rows_of.setdefault(history, [])
        for index in range(history.model_computed // self._page_tokens, len(hashes)):
            if (row := self._pool.find(hashes[index])) is None:
                return
            self._pool.share(row)
            self._pool.release(rows[index : index + 1])
            rows[index : index + 1] = [row]
            history.model_computed = (index + 1) * self._page_tokens

    def page_table(self, history: DraftHistory, token_count: int) -> list[int] | None:
        """With room for so many tokens, or None if the pool has not that much."""
        rows, groups = self._rows_of[history], range(self._group_count)
        missing = -(-token_count // self._page_tokens) - len(rows)
        if missing > self._pool.free_count:
            return None
        rows += [self._pool.take() for _ in range(missing)]
        return [row * len(groups) + group for row in rows for group in groups]

    def advance(self, history: DraftHistory, hashes: Sequence[bytes], computed: int) -> None:
        end = min(computed // self._page_tokens, len(hashes))
        for index in range(history.model_computed // self._page_tokens, end):
            self._pool.publish(self._rows_of[history][index], hashes[index])
        history.model_computed = computed
