"""The page pool: reference counts of KV pages, and the eviction order of free, matchable ones.

State slots are pooled in the same way: a matchable one is a snapshot.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from ropeway.compute.batch import NO_PAGE
from ropeway.engine.cache.prompt_scores import PageScores

# Beyond this share of the pool retained pages go first, or nothing else could be reused at all.
_MAX_RETAINED_SHARE = 0.75


class PagePool:
    """A pool in which each page is either held, blank or cached. `is_retained` takes a key."""

    def __init__(
        self, page_count: int, is_retained: Callable[[bytes], bool] = lambda key: False
    ) -> None:
        self.holder_counts = [0] * page_count
        self.versions = [0] * page_count
        """Each rises before its page is written anew, which shows up a copy made meanwhile."""
        self.evictions = 0
        self.scores: dict[bytes, PageScores] = {}
        """Of some matchable pages, by key."""
        self._is_retained = is_retained
        # A stack, so that memory once touched is used again before any more is committed.
        self._blank = list(reversed(range(page_count)))
        self._ordinary = OrderedDict[int, None]()  # the next to be evicted comes first
        self._retained = OrderedDict[int, None]()
        self._page_of_key: dict[bytes, int] = {}
        self._key_of_page: dict[int, bytes] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of_key

    @property
    def free_count(self) -> int:
        return len(self._blank) + len(self._ordinary) + len(self._retained)

    @property
    def used_count(self) -> int:
        return len(self.holder_counts) - self.free_count

    @property
    def cached_count(self) -> int:
        return len(self._ordinary) + len(self._retained)

    @property
    def retained_count(self) -> int:
        return len(self._retained)

    def can_retain(self, more_count: int = 0) -> bool:
        """Whether retained pages, with this many more, would still outlast ordinary ones."""
        return len(self._retained) + more_count <= _MAX_RETAINED_SHARE * len(self.holder_counts)

    def take(self) -> int:
        """Hold a page to write to. `free_count` must not be 0."""
        if self._blank:
            page = self._blank.pop()
        else:
            cached = self._ordinary if self._ordinary and self.can_retain() else self._retained
            page, _ = cached.popitem(last=False)
            self._unpublish(page)
            self.evictions += 1
        self.holder_counts[page] = 1
        self.versions[page] += 1
        return page

    def find(self, key: bytes) -> int | None:
        """The page with these contents. Unless it is shared, the next `take` may evict it."""
        return self._page_of_key.get(key)

    def share(self, page: int) -> None:
        """Hold a page that `find` gave, to read only."""
        self._uncache(page)
        self.holder_counts[page] += 1

    def publish(self, page: int, key: bytes) -> None:
        """Make a full, held page matchable, unless a held one with the same contents is.

        A cached twin gives way, or it could be evicted before the pages that follow this one.
        """
        twin = self._page_of_key.get(key)
        if twin is not None:
            if self.holder_counts[twin]:
                return
            del self._key_of_page[twin]
            self._uncache(twin)
            self._blank.append(twin)
        self._page_of_key[key] = page
        self._key_of_page[page] = key

    def forget(self, key: bytes) -> None:
        """Make a page unmatchable, if there is one with these contents."""
        if (page := self.find(key)) is not None:
            self._unpublish(page)
            if not self.holder_counts[page]:
                self._uncache(page)
                self._blank.append(page)

    def touch(self, key: bytes) -> None:
        """Count a cached page as released just now, retained or not as it now is."""
        if (page := self.find(key)) is not None:
            self.share(page)
            self.release((page,))

    def release(self, pages: Sequence[int]) -> None:
        """Let go of one request's pages. Its tail is evicted first: a tail is no use alone."""
        for page in reversed(pages):
            if page == NO_PAGE:
                continue
            self.holder_counts[page] -= 1
            if self.holder_counts[page]:
                continue
            if (key := self._key_of_page.get(page)) is None:
                self._blank.append(page)
            elif self._is_retained(key):
                self._retained[page] = None
            else:
                self._ordinary[page] = None

    def _uncache(self, page: int) -> None:
        self._ordinary.pop(page, None)
        self._retained.pop(page, None)

    def _unpublish(self, page: int) -> None:
        key = self._key_of_page.pop(page)
        del self._page_of_key[key]
        self.scores.pop(key, None)
