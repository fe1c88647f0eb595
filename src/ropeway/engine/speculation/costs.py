"""Speculation's cost model: how a decode tick's time grows with its rows."""

import math

# While a tick is bound by memory, more rows are nearly free. Later each costs its full share.
_PRIOR_EXPONENTS = (0.1, 0.2, 0.4, 0.75, 0.9, 1.0, 1.0, 1.0, 1.0, 1.0)
_LEARNING_RATE = 0.1
_DAMPING = 0.3  # two ticks of nearly the same size differ mostly by noise
_MAX_SURPRISE = 0.5  # in doublings of time; more is some other process taking the core


class RowCosts:
    """Keeps, for each doubling of the rows, the power of two by which it multiplies the time.

    It learns from the ratio between one tick and the next, so neither a machine that slows down
    for a while nor a growing context is mistaken for the cost of rows.
    """

    def __init__(self) -> None:
        self._exponents = list(_PRIOR_EXPONENTS)
        self._last: tuple[int, float] | None = None

    def relative(self, row_count: int) -> float:
        """A tick's time, where one of a single row takes 1."""
        doublings = math.log2(row_count)
        whole = min(int(doublings), len(self._exponents) - 1)
        partial = self._exponents[whole] * (doublings - whole)
        return math.exp2(sum(self._exponents[:whole]) + partial)

    def observe(self, row_count: int, elapsed_s: float) -> None:
        last, self._last = self._last, (row_count, elapsed_s)
        if last is None or last[0] == row_count or not (last[1] > 0 and elapsed_s > 0):
            return
        (few, few_s), (many, many_s) = sorted((last, (row_count, elapsed_s)))
        surprise = math.log2(many_s / few_s * self.relative(few) / self.relative(many))
        surprise = max(-_MAX_SURPRISE, min(surprise, _MAX_SURPRISE))
        low, high = math.log2(few), math.log2(many)
        spans = {
            index: min(high, index + 1) - max(low, index)
            for index in range(int(low), min(math.ceil(high), len(self._exponents)))
        }
        step = _LEARNING_RATE * surprise / (sum(span**2 for span in spans.values()) + _DAMPING)
        for index, span in spans.items():
            self._exponents[index] = max(0.0, min(self._exponents[index] + step * span, 1.0))

    def forget_last_tick(self) -> None:
        """The next tick can't be compared with the last: something else came between."""
        self._last = None
