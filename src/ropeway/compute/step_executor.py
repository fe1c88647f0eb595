"""The private side of the executor interface: one ragged forward pass over paged state."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.batch import Batch, Segment, StepResult
from ropeway.compute.tower import Job, TileEncoder
from ropeway.core.priority import Priority

ModelT = TypeVar("ModelT")


class StepExecutor(ABC, Generic[ModelT]):
    """Runs batches. A target's result depends on its request's tokens and `Sampling` alone."""

    model: ModelT
    device: str = "cpu"
    memory_bytes: int = 0
    """The weights, and a pool whose size was given. Only on the CPU."""
    page_tokens: int
    page_count: int
    """Pages are all of one size, and any cache group may use any of them."""
    cache_windows: tuple[int | None, ...] = (None,)
    """For each cache group, how many keys a token sees, its own included, or None for all of them.
    A model with no attention has no groups, and no pages."""
    state_slot_count: int = 0
    """Zero unless the model has recurrent layers. Then every segment needs a slot."""
    state_slot_bytes: int = 0
    max_guess_count: int | None = None
    """The most guessed tokens in one segment, if there is a limit."""
    page_memory: NDArray[np.uint8]
    """A writable row of bytes for each page, to be touched only between steps. A row may be copied
    to any page of an executor with the same release, model, formats and instruction set. Only on
    the CPU: `read_page` and `fill_page` work on every device."""
    slot_memory: NDArray[np.uint8]
    """Likewise for each state slot."""
    attention_break_even_tokens: int
    """The context length at which a token's attention costs as much as the rest of its pass."""
    full_speed_tokens: int = 512
    """Larger chunks of prefill are no faster per token."""
    expert_sparsity: float = 1.0
    """How many tokens a mixture takes to give each of its experts one."""
    short_context_tokens: int | None = None
    """Under LongRoPE, a longer text is run in segments that say `is_long`, from its first token."""
    runs_ahead: bool = False
    """Whether it makes use of `Batch.continues`."""
    tower: TileEncoder | None = None
    """Makes the embeddings of `Insert`s, if the model reads images. It runs within a turn."""

    @abstractmethod
    def step(self, batch: Batch) -> StepResult:
        """Run the batch. Running a position again overwrites its place in its page.

        A batch refused with `ValueError` has changed nothing but the destinations of its copies.
        After any other error its segments' slots must be cleared or copied over before they go on.
        """

    def pool(self, segments: list[Segment]) -> NDArray[np.float32]:
        """`step` for a model that pools: a row for each segment that has targets."""
        raise NotImplementedError

    def prefill_in_pieces(self, segment: Segment) -> Job:
        """`step` for a segment with no targets that is too long for a tick, and can't be cut."""
        raise NotImplementedError

    def turn(self, priority: Priority) -> AbstractContextManager[None]:
        """Entered for each tick. It waits while other engines have the device."""
        return nullcontext()

    def read_page(self, page_id: int) -> NDArray[np.uint8]:
        """A copy. Any thread may take one, during a step too."""
        contents: NDArray[np.uint8] = self.page_memory[page_id].copy()
        return contents

    def fill_page(self, page_id: int, read_into: Callable[[memoryview], bool]) -> bool:
        """Any thread may fill a page that no batch uses. Returns whether `read_into` succeeded."""
        return read_into(self.page_memory[page_id].data)

    @abstractmethod
    def close(self) -> None:
        """Give back threads and memory."""
