"""A model that runs in this server, and so keeps its sequences' time and state itself."""

import asyncio
from abc import abstractmethod
from collections.abc import Set
from math import inf
from time import monotonic
from typing import Any

from ropeway.core.sequence import SequenceId, SequenceTable
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.persistence.store import SequenceStore
from ropeway.tensor_models.tensors import Tensors

_LONGEST_SLEEP_S = 3600.0


class LocalModel(Model):
    """Connects a `SequenceTable` to the event loop's clock and to the model's store."""

    def __init__(
        self,
        config: Message,
        version: int,
        sequences: SequenceTable[Any],
        store: SequenceStore | None,
    ) -> None:
        super().__init__(config, version, store)
        self._sequences = sequences
        self._loop = asyncio.get_running_loop()
        self._tick_is_due = False
        self._is_saving = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_s = inf

    def save_sequences(self) -> None:
        if self.store is not None:
            self._is_saving = True
            self._sequences.park_idle(0)
            self._tick()

    def hold_sequence(self, sequence_id: SequenceId) -> None:
        self._sequences.hold(sequence_id)

    def release_sequence(self, sequence_id: SequenceId) -> None:
        self._sequences.release(sequence_id, monotonic())
        self._tick_soon()

    def has_sequence(self, sequence_id: SequenceId) -> bool:
        return sequence_id in self._sequences.newest or super().has_sequence(sequence_id)

    @abstractmethod
    def _dispatch(self, now: float) -> None:
        """Start what can run, end what is due, and call `_tick_at` for what is due later."""

    def _abandon(self, sequence_id: SequenceId) -> None:
        self._sequences.abandon(sequence_id)
        self._tick_soon()

    def _resume(self, sequence_id: SequenceId, state: Tensors) -> None:
        self._sequences.resume(sequence_id, state, monotonic())
        self._tick_soon()

    def _stop_ticking(self) -> None:
        self.closed = True
        if self._timer:
            self._timer.cancel()

    def _save_busy_sequences(self, held_ids: Set[SequenceId]) -> None:
        """A held one is halfway through a request, and may be ahead of its last answer."""
        if self._is_saving and self.store is not None:
            self.store.lost_count += len(held_ids)
            for sequence_id, state in self._sequences.answered_states().items():
                if sequence_id not in held_ids:
                    self._save(sequence_id, state)

    def _tick_soon(self) -> None:
        # Not at once, so that requests read in the same turn of the loop share a batch.
        if not self._tick_is_due:
            self._tick_is_due = True
            self._loop.call_soon(self._tick)

    def _tick(self) -> None:
        self._tick_is_due = False
        if not self.closed:
            self._dispatch(monotonic())

    def _tick_at(self, deadline_s: float, now: float) -> None:
        # A timer that fires early costs one idle tick, so it is only ever moved earlier.
        if deadline_s < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer_s = deadline_s
            delay_s = min(deadline_s - now, _LONGEST_SLEEP_S)
            self._timer = self._loop.call_later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_s = None, inf
        self._tick()
