"""Feeds texts to an executor by hand, holding no page longer than its contract demands."""

import random

import numpy as np

from ropeway.compute.batch import NO_PAGE, NO_SLOT, SAMPLE, Batch, Sampling, Segment
from ropeway.models.loading.loader import load_executor


def open_driver(model, **options):
    return Driver(load_executor(model, **{"dtype": "float32", "kv_cache_tokens": 2048} | options))


class Driver:
    """Whatever is not in use is filled with NaN, so that reading it shows."""

    def __init__(self, executor):
        self.executor = executor
        self.free_pages = random.Random(0).sample(range(executor.page_count), executor.page_count)
        executor.page_memory.fill(0xFF)
        self._sampling = Sampling(top_logprob_count=executor.model.vocab_size)

    def logprobs(self, texts, chunk_sizes, first_target=0):
        """[position, token id] for each text. They run side by side, each in its own chunk size.

        Under LongRoPE, all take the factors that suit the first.
        """
        is_long = len(texts[0]) > (self.executor.short_context_tokens or np.inf)
        self.executor.slot_memory[: len(texts)].fill(0xFF)
        tables, rows = [[] for _ in texts], [[] for _ in texts]
        for tick in range(max(-(-len(t) // n) for t, n in zip(texts, chunk_sizes, strict=True))):
            segments = {
                index: self.segment(
                    text[tick * n :][:n], tick * n, tables[index], index, first_target
                )._replace(is_long=is_long)
                for index, (text, n) in enumerate(zip(texts, chunk_sizes, strict=True))
                if tick * n < len(text)
            }
            results = iter(self.run(Batch(list(segments.values()))))
            for index, segment in segments.items():
                rows[index] += [next(results) for _ in segment.targets]
        for table in tables:
            self._give_back(table, range(len(table)))
        return [np.array(each) for each in rows]

    def run(self, batch):
        """Every token's logprob, for each target."""
        tops = self.executor.step(batch).top_logprobs
        token_ids = range(self.executor.model.vocab_size)
        return [list(map(dict(top).__getitem__, token_ids)) for top in tops]

    def segment(self, token_ids, start, table, slot, first_target=0):
        """Brings `table` up to date: gives back what has left a window, and takes what is new."""
        windows, page_tokens = self.executor.cache_windows, self.executor.page_tokens
        end = start + len(token_ids)
        for group, window in enumerate(windows):
            expired_count = max(0, start - window + 1) // page_tokens if window else 0
            self._give_back(table, range(group, expired_count * len(windows), len(windows)))
        while len(table) < -(-end // page_tokens) * len(windows):
            table.append(self.free_pages.pop())
        targets = [SAMPLE] * (end - max(start, first_target))
        state_slot = slot if self.executor.state_slot_count else NO_SLOT
        return Segment(token_ids, start, table, targets, self._sampling, state_slot=state_slot)

    def _give_back(self, table, indices):
        for index in indices:
            if table[index] != NO_PAGE:
                self.executor.page_memory[table[index]].fill(0xFF)
                self.free_pages.append(table[index])
                table[index] = NO_PAGE
