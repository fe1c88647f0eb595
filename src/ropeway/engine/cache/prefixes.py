"""Prefix matching: the keys of a text's pages and snapshots, and how far they let a request skip.

A prefix of whole pages is known by a hash of its last page's tokens and of the prefix before that,
so equal hashes mean equal text, and images, from position 0. A key is such a hash and a tag: for
one cache group's last page of that prefix, or for the recurrent state at its end.

The choices of one request share its prompt in the same way as requests do. With the prefix cache
off, they do so under a salt that is theirs alone.
"""

from array import array
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256

from ropeway.engine.request_state import RequestState

HASH_BYTES = 32
SNAPSHOT_TAG = b"state"


class PrefixMatcher:
    """Hashes and matches prefixes, counted in pages. `windows` has each cache group's."""

    def __init__(
        self,
        page_tokens: int,
        windows: Sequence[int | None],
        *,
        has_state: bool,
        are_shared: bool,
    ) -> None:
        self.page_tokens = page_tokens
        self.windows = windows
        self.are_shared = are_shared
        self._has_state = has_state
        # The group whose pages last longest has no tag. Prompt logprobs are kept with those pages.
        untagged = windows.index(None) if None in windows else 0
        self.group_tags = [
            b"" if group == untagged else group.to_bytes(2) for group in range(len(windows))
        ]
        pairs = list(zip(self.group_tags, windows, strict=True))
        self._unwindowed_tags = [tag for tag, window in pairs if window is None]
        self._windowed_tags = [(tag, window) for tag, window in pairs if window is not None]

    def shareable(self, req: RequestState, token_count: int) -> int:
        """How many pages of a request's first `token_count` tokens another request may find."""
        if self.are_shared:
            return token_count // self.page_tokens
        work = req.work
        return min(token_count, work.prompt_length) // self.page_tokens if work.request.n > 1 else 0

    def skippable(self, req: RequestState) -> int:
        """The last token is always computed, since its logits are needed."""
        return self.shareable(req, len(req.work.token_ids) - 1)

    def hash(self, req: RequestState, index: int) -> bytes:
        """Of the prefix that ends with page `index`."""
        hashes = req.page_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.page_tokens
            tokens = array("i", req.work.token_ids[start : start + self.page_tokens])
            before = hashes[-1] if hashes else self._root_hash(req)
            inserts = req.work.inserts
            given = inserts.contents(start, start + self.page_tokens) if inserts else b""
            hashes.append(sha256(b"page" + before + tokens.tobytes() + given).digest())
        return hashes[index]

    def snapshot_key(self, req: RequestState, length: int) -> bytes:
        return self.hash(req, length - 1) + SNAPSHOT_TAG

    def first_in_window(self, window: int | None, position: int) -> int:
        """The first page that the token at `position` attends to."""
        return max(0, position - window + 1) // self.page_tokens if window else 0

    def pages(
        self, req: RequestState, start: int, end: int, seen_from: int = 0
    ) -> Iterator[tuple[int, bytes]]:
        """The place in the page table and the key of each group's pages from `start` to `end`.

        Those that have left their window by position `seen_from` are left out.
        """
        firsts = [self.first_in_window(window, seen_from) for window in self.windows]
        for index in range(start, end):
            page_hash = self.hash(req, index)
            for group, tag in enumerate(self.group_tags):
                if index >= firsts[group]:
                    yield index * len(firsts) + group, page_hash + tag

    def unbroken(self, req: RequestState, limit: int, has: Callable[[bytes], bool]) -> int:
        """How far, up to `limit`, the groups with no window have every page that it lacks."""
        length = req.computed // self.page_tokens
        if not self._unwindowed_tags:
            return max(length, limit)
        while length < limit and all(
            has(self.hash(req, length) + tag) for tag in self._unwindowed_tags
        ):
            length += 1
        return length

    def resumable(self, req: RequestState, limit: int, has: Callable[[bytes], bool]) -> int:
        """The longest prefix, within an `unbroken` one, that also has its windows and its state."""
        own = req.computed // self.page_tokens
        length = limit
        while length > own:
            if self._has_state and not has(self.snapshot_key(req, length)):
                length -= 1
            elif (missing := self._last_missing(req, own, length, has)) is not None:
                length = missing  # every prefix in between has that page in its window too
            else:
                return length
        return own

    def _last_missing(
        self, req: RequestState, own: int, length: int, has: Callable[[bytes], bool]
    ) -> int | None:
        for tag, window in self._windowed_tags:
            first = max(own, self.first_in_window(window, length * self.page_tokens))
            for index in reversed(range(first, length)):
                if not has(self.hash(req, index) + tag):
                    return index
        return None

    def _root_hash(self, req: RequestState) -> bytes:
        """Tagged differently from a page, so that no salt can pose as one. A long text has
        other keys and values than a short one with the same start, so it has another tag."""
        work = req.work
        salt = work.request.cache_salt if self.are_shared else work.request_id
        tag = "long" if req.is_long else "salt"
        root = sha256(f"{tag}{'' if salt is None else salt}".encode()).digest()
        return sha256(b"lora" + root + work.adapter.digest).digest() if work.adapter else root
