"""The private side of the executor interface: one ragged forward pass over paged state."""

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ropeway.compute.batch import Batch, StepResult

ModelT = TypeVar("ModelT")


class StepExecutor(ABC, Generic[ModelT]):
    """Runs batches. A target's result depends on its request's tokens and `Sampling` alone."""

    model: ModelT
    page_tokens: int
    page_count: int
    attention_break_even_tokens: int
    """The context length at which a token's attention costs as much as the rest of its pass."""

    @abstractmethod
    def step(self, batch: Batch) -> StepResult:
        """Run the batch. Running a position again overwrites its place in its page."""

    @abstractmethod
    def close(self) -> None:
        """Give back threads and memory."""
