"""Counts who holds each KV page, and keeps free ones matchable until they are reused."""

from collections import OrderedDict
from collections.abc import Sequence

from ropeway.generation.prompt_scores import PageScores


class PagePool:
    """Each page is in exactly one state: held, blank or cached."""

    def __init__(self, page_count: int) -> None:
        self.holder_counts = [0] * page_count
        self.evictions = 0
        self.scores: dict[int, PageScores] = {}
        """Of some matchable pages."""
        # A stack, so that memory once touched is used again before any more is committed.
        self._blank = list(reversed(range(page_count)))
        self._cached = OrderedDict[int, None]()  # the next to be evicted comes first
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def cached_count(self) -> int:
        return len(self._cached)

    def take(self) -> int:
        """Hold a page to write to. `free_count` must not be 0."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            self._unpublish(page)
            self.evictions += 1
        self.holder_counts[page] = 1
        return page

    def find(self, page_hash: bytes) -> int | None:
        """The page with these contents. Unless it is shared, the next `take` may evict it."""
        return self._page_of_hash.get(page_hash)

    def share(self, page: int) -> None:
        """Hold a page that `find` gave, to read only."""
        self._cached.pop(page, None)
        self.holder_counts[page] += 1

    def publish(self, page: int, page_hash: bytes) -> int:
        """Make a full page matchable, unless one with the same contents is. Returns which is."""
        page = self._page_of_hash.setdefault(page_hash, page)
        self._hash_of_page[page] = page_hash
        return page

    def forget(self, page_hash: bytes) -> None:
        """Make a page unmatchable, if there is one with these contents."""
        if (page := self.find(page_hash)) is not None:
            self._unpublish(page)
            if page in self._cached:
                del self._cached[page]
                self._blank.append(page)

    def release(self, pages: Sequence[int]) -> None:
        """Let go of one request's pages. Its tail is evicted first: a tail is no use alone."""
        for page in reversed(pages):
            self.holder_counts[page] -= 1
            if self.holder_counts[page]:
                continue
            if page in self._hash_of_page:
                self._cached[page] = None
            else:
                self._blank.append(page)

    def _unpublish(self, page: int) -> None:
        del self._page_of_hash[self._hash_of_page.pop(page)]
        self.scores.pop(page, None)
