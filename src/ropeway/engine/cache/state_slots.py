"""Gives each job of a recurrent model its state slot, and keeps snapshots in the slots left over.

State can't be rewound, so a prefix can be skipped only where a snapshot was taken. A job leaves one
at each of its checkpoints, where its prefill is cut for the purpose, and a rolling one at the last
page boundary where a segment of it ended.

Copies are only listed here. They run in order, ahead of the next batch, so a snapshot can be
matched as soon as it is listed, and needs no pinning while it is resumed from.
"""

from bisect import bisect_left
from collections.abc import Iterable

from ropeway.compute.batch import NO_SLOT
from ropeway.engine.cache.page_pool import PagePool
from ropeway.engine.cache.prefixes import Prefixes
from ropeway.engine.cache.transfers import Transfers
from ropeway.engine.job import Job

# A chat template's next turn often drops the last few tokens that open an answer.
_REWRITTEN_TOKENS = 12
# Further back, for another question about the same document.
_CHECKPOINT_DISTANCES = (_REWRITTEN_TOKENS, 256, 2048)


class StateSlots:
    def __init__(self, pool: PagePool, prefixes: Prefixes) -> None:
        self.pool = pool
        self._prefixes = prefixes
        self._page_tokens = prefixes.page_tokens

    def prompt_end(self, job: Job) -> int:
        """The checkpoint that the next turn of a chat is sure to share."""
        return self._checkpoint(job, _REWRITTEN_TOKENS)

    def choose_checkpoints(self, job: Job, running: Iterable[Job]) -> None:
        """Near the end of a new job's prompt, and where it parts from other unfinished prompts."""
        job.checkpoints.update(self._checkpoint(job, each) for each in _CHECKPOINT_DISTANCES)
        for other in running:
            shared = self._shared_length(job, other)
            if other.computed < shared * self._page_tokens:
                job.checkpoints.add(shared)
                other.checkpoints.add(shared)

    def tokens_to_checkpoint(self, job: Job) -> int:
        """How many of the tokens that a job owes may go in one segment."""
        ahead = (length * self._page_tokens - job.computed for length in job.checkpoints)
        return min([job.owed, *(count for count in ahead if count > 0)])

    def aligned(self, job: Job, token_count: int) -> int:
        """Shorten a chunk to end on a page, if it can spare that, so that it leaves a snapshot."""
        excess = (job.computed + token_count) % self._page_tokens
        may_cut = self._prefixes.are_shared and 2 * excess <= token_count < job.owed
        return token_count - excess if may_cut else token_count

    def resume(self, job: Job, length: int, transfers: Transfers) -> None:
        """Give a job a slot if it has none, and the state after `length` pages if that is not 0."""
        key = self._prefixes.snapshot_key(job, length) if length else b""
        self.pool.touch(key)
        snapshot = self.pool.find(key)
        if job.slot == NO_SLOT:
            job.slot = self.pool.take()  # the snapshot itself, if there is no other
        if snapshot is not None and snapshot != job.slot:
            transfers.slot_copies.append((snapshot, job.slot))

    def snapshot(self, job: Job, length: int, transfers: Transfers) -> None:
        """The job's state stands at the end of `length` pages."""
        key = self._prefixes.snapshot_key(job, length)
        if job.rolling_snapshot:
            self.pool.forget(job.rolling_snapshot)
            job.rolling_snapshot = b""
        if key in self.pool:
            self.pool.touch(key)
        elif self.pool.free_count:
            slot = self.pool.take()
            transfers.slot_copies.append((job.slot, slot))
            self.pool.publish(slot, key)
            self.pool.release((slot,))
            if length not in job.checkpoints:
                job.rolling_snapshot = key

    def _checkpoint(self, job: Job, distance: int) -> int:
        return self._prefixes.shareable(job, max(0, job.work.prompt_length - distance))

    def _shared_length(self, job: Job, other: Job) -> int:
        prefixes = self._prefixes
        most = min(prefixes.skippable(job), prefixes.skippable(other))
        return bisect_left(
            range(most), True, key=lambda at: prefixes.hash(job, at) != prefixes.hash(other, at)
        )
