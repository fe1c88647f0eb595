"""The recurrent-state cache: a slot for each running request, and snapshots in those left over.

State can't be rewound, so a prefix can be skipped only where a snapshot was taken. A request leaves
one at each of its checkpoints, where its prefill is cut for the purpose, and a rolling one at the
last page boundary where a segment of it ended.

Copies are only listed here. They run in order, ahead of the next batch, so a snapshot can be
matched as soon as it is listed, and needs no pinning while it is resumed from.
"""

from bisect import bisect_left
from collections.abc import Iterable

from ropeway.compute.batch import NO_SLOT
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.cache.prefixes import PrefixMatcher
from ropeway.engine.cache.transfers import Transfers
from ropeway.engine.request_state import RequestState

# A chat template's next turn often drops the last few tokens that open an answer.
_REWRITTEN_TOKENS = 12
# Further back, for another question about the same document.
_CHECKPOINT_DISTANCES = (_REWRITTEN_TOKENS, 256, 2048)


class StateSlots:
    def __init__(self, pool: PagePool, prefixes: PrefixMatcher) -> None:
        self.pool = pool
        self._prefixes = prefixes
        self._page_tokens = prefixes.page_tokens

    def prompt_end(self, req: RequestState) -> int:
        """The checkpoint that the next turn of a chat is sure to share."""
        return self._checkpoint(req, _REWRITTEN_TOKENS)

    def choose_checkpoints(self, req: RequestState, running: Iterable[RequestState]) -> None:
        """Near the end of a new request's prompt, and where it parts from unfinished ones."""
        req.checkpoints.update(self._checkpoint(req, each) for each in _CHECKPOINT_DISTANCES)
        if inserts := req.work.inserts:  # for another question about the same images
            req.checkpoints.add(self._prefixes.shareable(req, inserts.end))
        for other in running:
            shared = self._shared_length(req, other)
            if other.computed < shared * self._page_tokens:
                req.checkpoints.add(shared)
                other.checkpoints.add(shared)

    def tokens_to_checkpoint(self, req: RequestState) -> int:
        """How many of the tokens that a request owes may go in one segment."""
        ahead = (length * self._page_tokens - req.computed for length in req.checkpoints)
        return min([req.owed, *(count for count in ahead if count > 0)])

    def aligned(self, req: RequestState, token_count: int) -> int:
        """Shorten a chunk to end on a page, if it can spare that, so that it leaves a snapshot."""
        excess = (req.computed + token_count) % self._page_tokens
        may_cut = self._prefixes.are_shared and 2 * excess <= token_count < req.owed
        return token_count - excess if may_cut else token_count

    def resume(self, req: RequestState, length: int, transfers: Transfers) -> None:
        """Give a request a slot if it has none, and the state after `length` pages, if any."""
        key = self._prefixes.snapshot_key(req, length) if length else b""
        self.pool.touch(key)
        snapshot = self.pool.find(key)
        if req.slot == NO_SLOT:
            req.slot = self.pool.take()  # the snapshot itself, if there is no other
        if snapshot is not None and snapshot != req.slot:
            transfers.slot_copies.append((snapshot, req.slot))

    def snapshot(self, req: RequestState, length: int, transfers: Transfers) -> None:
        """The request's state stands at the end of `length` pages."""
        key = self._prefixes.snapshot_key(req, length)
        if req.rolling_snapshot:
            self.pool.forget(req.rolling_snapshot)
            req.rolling_snapshot = b""
        if key in self.pool:
            self.pool.touch(key)
        elif self.pool.free_count:
            slot = self.pool.take()
            transfers.slot_copies.append((req.slot, slot))
            self.pool.publish(slot, key)
            self.pool.release((slot,))
            if length not in req.checkpoints:
                req.rolling_snapshot = key

    def _checkpoint(self, req: RequestState, distance: int) -> int:
        return self._prefixes.shareable(req, max(0, req.work.prompt_length - distance))

    def _shared_length(self, req: RequestState, other: RequestState) -> int:
        prefixes = self._prefixes
        most = min(prefixes.skippable(req), prefixes.skippable(other))
        return bisect_left(
            range(most), True, key=lambda at: prefixes.hash(req, at) != prefixes.hash(other, at)
        )
