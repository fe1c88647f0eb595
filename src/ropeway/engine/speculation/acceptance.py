"""How often one request's draft tokens are accepted."""

from collections.abc import Sequence

_LEARNING_RATE = 0.1


class AcceptanceRates:
    """A moving average of being right for each kind of guess. Kinds are numbered from 0."""

    __slots__ = ("_kinds", "_position", "_token_ids", "chances")

    def __init__(self, priors: Sequence[float]) -> None:
        self.chances = list(priors)
        self.expect(0, (), ())

    def expect(self, position: int, token_ids: Sequence[int], kinds: Sequence[int]) -> None:
        """Note a guess at the text from `position` on, whether or not the model will check it."""
        self._position, self._token_ids, self._kinds = position, token_ids, kinds

    def settle(self, text: Sequence[int]) -> list[bool]:
        """Learn from as much of the last guess as the text now shows, up to its first miss."""
        outcomes = []
        came = text[self._position : self._position + len(self._token_ids)]
        for actual, guessed, kind in zip(came, self._token_ids, self._kinds, strict=False):
            outcomes.append(is_right := actual == guessed)
            self.chances[kind] = moved_toward(self.chances[kind], is_right)
            if not is_right:
                break
        self._token_ids = ()
        return outcomes


def moved_toward(average: float, sample: float, rate: float = _LEARNING_RATE) -> float:
    return average + rate * (sample - average)
