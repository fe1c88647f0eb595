"""One tick's work for an executor, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE = -1
"""A target that asks for the next token to be sampled, where any other is a token to score."""

NO_TOKEN = -2
"""Sampled in place of a token when the logits were not finite or every token was ruled out."""

NO_PAGE = -1
"""Stands in a page table for a page that has been given back, or not taken yet."""

NO_SLOT = -1
"""The state slot of a request to a model that has none."""

NO_ADAPTER = -1

TokenMask = NDArray[np.int32]
"""Bit `id % 32` of word `id // 32` is set for each token that may be sampled."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How one request turns logits into tokens. Built once, and passed at every tick.

    Noise is a function of (seed, choice, position, token id) alone. Bias, penalties, suppression
    and masks apply first, then temperature, top-k, top-p and min-p. Reported logprobs are the
    model's own, from before all of these.
    """

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # 0 <= seed < 2**64
    choice: int = 0
    top_logprob_count: int | None = None  # None skips logprobs altogether
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt_length: int = 0  # presence and frequency count only the tokens after the prompt
    logit_bias: Sequence[tuple[int, float]] = ()
    suppressed_ids: Sequence[int] = ()  # never sampled as a token before `suppressed_until`
    suppressed_until: int = 0  # a position in the request's text, prompt included

    @property
    def needs_history(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class Insert(NamedTuple):
    """A run of tokens whose embeddings are given. The kernels read these fields by position."""

    start_position: int
    embeddings: NDArray[np.float32]
    """A row for each token, though a segment may hold only some of them."""
    grid_width: int = 0
    """If not 0, its rotary positions are a grid's. Text goes on from the end of the longer side."""
    is_bidirectional: bool = False
    """Each of its tokens sees them all, so no segment may end within it."""


class Segment(NamedTuple):
    """A run of one request's tokens. The kernels read these fields by position."""

    token_ids: Sequence[int]
    start_position: int
    page_ids: Sequence[int]
    """A page table for each of the executor's `cache_windows`, interleaved: of `n` groups, group
    `g` keeps position `p` in page `page_ids[p // page_tokens * n + g]`.

    A group needs its pages from the one with position `start_position - window + 1`, or 0 if it has
    no window, to the one with the last of `token_ids`. No other is read, and any may be `NO_PAGE`.
    """
    targets: Sequence[int]
    """One for each of the last `len(targets)` tokens: `SAMPLE`, or the next token to score.
    To a program that pools only their number matters: those tokens are pooled."""
    sampling: Sampling
    history: Sequence[int] = ()
    """Tokens from position 0 through `token_ids`, if `sampling.needs_history`."""
    masks: Sequence[TokenMask | None] = ()
    """Empty, or one for each target."""
    state_slot: int = NO_SLOT
    """The request's recurrent state, if the executor has slots. No other segment may share it.

    A segment that starts at position 0 clears the slot. Any other must start exactly where the slot
    stopped, which the slot itself records, or after any of the guesses that it then held.
    """
    is_long: bool = False
    """It takes the long rotary frequencies, if the model has them. Its pages must have too."""
    type_ids: Sequence[int] = ()
    """Each token's type, for an encoder that has several. Empty is all 0."""
    adapter: int = NO_ADAPTER
    """The number of the adapter whose terms are added to its products."""
    inserts: Sequence[Insert] = ()
    """Those that it has tokens of, in order."""
    rotary_lag: int = 0
    """How far the grids before those have left rotary positions behind positions."""
    guess_count: int = 0
    """So many of its last tokens may be taken back: the slot holds them apart from its state. At
    most the executor's `max_guess_count`."""


@dataclass(slots=True)
class Batch:
    """Segments of distinct requests. Each layer stores all their keys before any attends, so a
    segment may read pages that an earlier segment of the same batch fills."""

    segments: list[Segment] = field(default_factory=list)
    slot_copies: list[tuple[int, int]] = field(default_factory=list)
    """(source, destination) state slots, copied in order before any segment is checked or run. This
    takes a snapshot, or resumes from one. A batch may have copies and no segments."""
    continues: bool = False
    """The next batch is likely to be these requests again, each with the token that it samples now.

    Every segment then ends in `SAMPLE`, has no masks, and holds the pages for one more position. An
    executor may run that position at once, while its caller commits and plans. This changes no
    result and promises nothing: any batch may follow.
    """


class StepResult(NamedTuple):
    """One entry in each list per target, in the order of the batch."""

    token_ids: list[int]
    logprobs: list[float]
    """NaN where the request asked for none."""
    top_logprobs: list[list[tuple[int, float]]]
    """(token id, logprob), likeliest first."""
