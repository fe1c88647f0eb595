"""Speculative decoding's policy: how many tokens to guess for each request of a tick.

The aim is the greatest product of the streams' speeds, so that one stream's guesses must gain it
more than they cost all the others: the sum of log(expected tokens), less log(tick time) for each.
"""

import math
from collections.abc import Callable, Sequence

from ropeway.engine.request_state import RequestState
from ropeway.engine.speculation.acceptance import moved_toward
from ropeway.engine.speculation.costs import RowCosts
from ropeway.engine.speculation.draft import Draft
from ropeway.engine.speculation.draft_model import DraftModel, Proposal

_CAUTION = 0.9  # a gain is a forecast, and a cost is certain
_BEST_GAIN = _CAUTION * math.log(2)  # of one more row: a sure first guess
_LEAST_GAIN = 0.02
_TRUSTED_LOOKUP_CHANCE = 0.6  # above this, the draft model is not asked
_PRIOR_MODEL_SHARE = 0.2
_RECOVERY_RATE = 0.005  # or one slow step could rule the draft model out for ever
# A draft model reads about 25 tokens in the time of a one-row tick, and guessing on past the first
# token about triples the saving that is forecast for the first.
_READ_TOKENS_PER_TICK_SAVED = 75

Opening = tuple[RequestState, Draft]
"""A request, and its draft that has room for guesses."""


class Speculator:
    """Fills drafts from n-grams or a draft model, and trims them. `clock` gives seconds."""

    def __init__(self, model: DraftModel | None, clock: Callable[[], float]) -> None:
        self._model = model
        self._clock = clock
        self._costs = RowCosts()
        self._model_share = _PRIOR_MODEL_SHARE
        """The time of a draft model's step, against a plain tick's."""
        self._model_step_s: float | None = None

    def fill(self, openings: list[Opening], stream_count: int, row_count: int) -> None:
        """`row_count` is the size of the tick without guesses."""
        relative = self._costs.relative
        if stream_count * math.log(relative(row_count + 1) / relative(row_count)) > _BEST_GAIN:
            return
        for req, draft in openings:
            assert draft.history
            text = req.work.token_ids
            draft.token_ids, draft.chances = draft.history.ngram.propose(text, draft.room)
        spent = self._ask_model(openings, stream_count, row_count) if self._model else 0.0
        self._trim([draft for _, draft in openings], stream_count, row_count, spent)

    def observe(self, stream_count: int, row_count: int, elapsed_s: float) -> None:
        """Learn from a tick that only decoded."""
        self._costs.observe(row_count, elapsed_s)
        if self._model_step_s is None:
            self._model_share = moved_toward(self._model_share, _PRIOR_MODEL_SHARE, _RECOVERY_RATE)
        elif elapsed_s > 0:
            relative = self._costs.relative
            plain_s = elapsed_s * relative(stream_count) / relative(row_count)
            share = min(self._model_step_s / plain_s, 2 * self._model_share)
            self._model_share = moved_toward(self._model_share, share)
        self._model_step_s = None

    def pass_over_tick(self) -> None:
        """A tick ran whose time says nothing about decoding."""
        self._costs.forget_last_tick()
        self._model_step_s = None

    def _ask_model(self, openings: list[Opening], stream_count: int, row_count: int) -> float:
        """Guess a token at a time while the next is worth its step. Returns the relative time."""
        model, relative = self._model, self._costs.relative
        assert model
        step_cost = self._model_share * relative(stream_count)

        def weigh(
            proposals: list[Proposal], rows: int, spent: float
        ) -> tuple[list[Proposal], float]:
            """Those worth another guess, and what that gains beyond its cost."""
            now = relative(rows) + spent
            row_cost = stream_count * math.log((relative(rows + 1) + spent) / now)
            gains = {p: _gains([*p.chances, p.history.model_chance])[-1] for p in proposals}
            kept = [p for p in proposals if not p.has_ended and gains[p] > row_cost]
            then = relative(rows + len(kept)) + spent + step_cost
            surplus = sum(gains[p] for p in kept) - stream_count * math.log(then / now)
            return (kept if surplus > 0 else []), surplus

        model.release_stopped()
        unsure = [
            proposal
            for req, draft in openings
            if not (draft.chances and draft.chances[0] > _TRUSTED_LOOKUP_CHANCE)
            and (proposal := model.join(req, draft))
        ]
        promising, surplus = weigh(unsure, row_count, 0.0)
        # Reading holds up every stream, and the busier the batch the less a guess then saves.
        ticks_saved = surplus / max(len(promising), 1) * relative(row_count) / stream_count
        ready = model.catch_up([p for p in promising if _reading_pays(p, ticks_saved)])
        asked = active = weigh(ready, row_count, 0.0)[0]
        step_count, started_s = 0, self._clock()
        while active:
            model.guess(active)
            step_count += 1
            row_count += len(active)
            active = weigh(active, row_count, step_count * step_cost)[0]
        if step_count:
            self._model_step_s = (self._clock() - started_s) / step_count
        for proposal in asked:
            proposal.draft.token_ids, proposal.draft.chances = proposal.token_ids, proposal.chances
        return step_count * step_cost

    def _trim(self, drafts: list[Draft], stream_count: int, row_count: int, spent: float) -> None:
        """Keep the guesses that gain most, as many as gives the best score."""
        offers = [(gain, draft) for draft in drafts for gain in _gains(draft.chances)]
        offers.sort(key=lambda offer: -offer[0])
        relative = self._costs.relative
        plain = relative(row_count) + spent
        best_count, best_score, gained = 0, 0.0, 0.0
        for count, (gain, _) in enumerate(offers, 1):
            if gain < _LEAST_GAIN:
                break
            gained += gain
            score = gained - stream_count * math.log((relative(row_count + count) + spent) / plain)
            if score > best_score:
                best_count, best_score = count, score
        kept = [draft for _, draft in offers[:best_count]]
        for draft in drafts:
            draft.token_ids = draft.token_ids[: kept.count(draft)]


def _reading_pays(proposal: Proposal, ticks_saved_per_token: float) -> bool:
    """An answer is expected to go on for as long again, if its limit allows."""
    work = proposal.req.work
    ticks_saved = ticks_saved_per_token * min(work.completion_tokens, work.tokens_left)
    return proposal.unread_count <= _READ_TOKENS_PER_TICK_SAVED * ticks_saved


def _gains(chances: Sequence[float]) -> list[float]:
    """What each guess adds to the log of the tokens expected. Each adds less than the last."""
    gains = []
    survival = expected = 1.0
    for chance in chances:
        survival *= chance
        gains.append(_CAUTION * math.log1p(survival / expected))
        expected += survival
    return gains
