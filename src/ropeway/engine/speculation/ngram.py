"""N-gram drafting (prompt lookup): a text goes on as it did the last time it ended like this."""

from collections.abc import Sequence

from ropeway.engine.speculation.acceptance import AcceptanceRates

# The chance of being right after a match of 1, 2, ... tokens, before the request shows its own.
_PRIORS = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.8, 0.85, 0.85, 0.9)
_KINDS = [*range(len(_PRIORS)), *[len(_PRIORS) - 1] * 64]


class NgramProposer:
    """One request's drafter. It holds a character per token, which `rfind` scans at C's speed."""

    __slots__ = ("_acceptance", "_text")

    def __init__(self) -> None:
        self._text = ""
        self._acceptance = AcceptanceRates(_PRIORS)

    def propose(self, token_ids: list[int], limit: int) -> tuple[list[int], Sequence[float]]:
        """Up to `limit` tokens, and for each its chance if those before it are right."""
        self._acceptance.settle(token_ids)
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        length, end = self._longest_match()
        if not length:
            return [], ()
        guessed = token_ids[end : end + limit]
        kinds = _KINDS[length - 1 : length - 1 + len(guessed)]  # each right token extends the match
        self._acceptance.expect(len(token_ids), guessed, kinds)
        return guessed, [self._acceptance.chances[kind] for kind in kinds]

    def _longest_match(self) -> tuple[int, int]:
        """The length of the longest ending that came before, and where it last ended."""
        text = self._text
        end = len(text) - 1
        for length in range(len(_PRIORS)):
            start = text.rfind(text[-length - 1 :], 0, end)
            if start < 0:
                return length, end
            end = start + length + 1
        return len(_PRIORS), end
