"""The tokens that one segment runs beyond those that its request knows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ropeway.engine.speculation.acceptance import AcceptanceRates
from ropeway.engine.speculation.ngram import NgramProposer

# By fifths of the draft model's own probability for its token.
_MODEL_PRIORS = (0.3, 0.45, 0.65, 0.8, 0.93)
TYPICAL_MODEL_CHANCE = 0.65


@dataclass(slots=True, eq=False)
class DraftHistory:
    """What the drafters remember of one request, for as long as it runs."""

    ngram: NgramProposer = field(default_factory=NgramProposer)
    model_acceptance: AcceptanceRates = field(
        default_factory=lambda: AcceptanceRates(_MODEL_PRIORS)
    )
    model_chance: float = TYPICAL_MODEL_CHANCE
    """Of a token that the draft model has yet to give."""
    model_computed: int = 0
    """The known tokens that the draft model has keys for."""
    model_guessed: Sequence[int] = ()
    """The guesses whose keys follow them."""
    model_has_failed: bool = False
    is_over: bool = False


@dataclass(slots=True, eq=False)
class Draft:
    """One segment's draft. The scheduler grants the room, and the runner chooses the tokens."""

    room: int
    history: DraftHistory | None
    """None if only tokens that a grammar forces may be added."""
    token_ids: list[int] = field(default_factory=list)
    chances: Sequence[float] = ()
    """For each guessed token, that it is right if those before it are. Empty if they are forced."""
