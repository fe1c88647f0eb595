"""Chunked prefill's budget: how much of it a tick may hold, so that streams keep flowing.

Cost is counted in units of one token at the start of a context; deeper in, a token costs more,
since it attends to all before it. Two things are learned: the time that a unit of prefill adds to a
tick, and the time that a tick of decodes alone takes.
"""

import math
from collections import deque

TARGET_TICK_MS = 180.0
"""The most that prefill fills a tick to. An odd one takes 1.6 times that: still under 300 ms."""

_LEAST_ADDED_MS = 80.0
_ADDED_MS_PER_WAITING_UNIT = 1 / 16
_LEAST_SHARE_OF_DECODING = 0.5  # keeps prompts moving when decoding alone fills a tick
_LEAST_TOKENS = 8  # for each weight that a chunk reads, so a mixture takes more
_LEAST_TOKENS_CAP = 64
_UNHURRIED_TICKS = 4  # with no stream running, an urgent arrival waits no longer than so many
_UNMEASURED_UNIT_MS = TARGET_TICK_MS / 64
_DECODE_TICKS_KEPT = 5  # the quickest of them counts, so that a stall is not taken for the rule
_STRETCH = 1.1  # to finish a prompt, since its last few tokens would cost a pass over the weights


class PrefillPacer:
    """A cost model that learns from committed ticks, and opens each new tick's budget."""

    def __init__(
        self,
        token_budget: int | None,
        attention_break_even_tokens: int,
        full_speed_tokens: int,
        expert_sparsity: float = 1.0,
    ) -> None:
        self.least_tokens = min(round(_LEAST_TOKENS * expert_sparsity), _LEAST_TOKENS_CAP)
        self._most_tokens = full_speed_tokens
        self._token_budget = token_budget
        self._break_even = attention_break_even_tokens
        self._unit_ms: float | None = None
        self._decode_ticks = deque[tuple[float, float]](maxlen=_DECODE_TICKS_KEPT)
        """The milliseconds and units of the latest ticks that held no prefill."""
        self._aim_ms = TARGET_TICK_MS
        """How long the tick under way should take if its streams are not to notice."""

    def cost(self, token_count: int, position_sum: float) -> float:
        return token_count + position_sum / self._break_even

    def chunk_cost(self, start: int, token_count: int) -> float:
        return self.cost(token_count, token_count * (start + token_count / 2))

    def tokens_for(self, start: int, units: float) -> int:
        """The inverse of `chunk_cost`."""
        depth = self._break_even + start
        return int(math.sqrt(depth * depth + 2 * self._break_even * units) - depth)

    def open_budget(
        self, decode_units: float, *, streams_running: bool, waiting_units: float = math.inf
    ) -> "PrefillBudget":
        """`waiting_units` is the whole cost of the prompts that are not finished.

        A short prompt adds little to the streams' pause. A long one, or a crowd, adds more, since
        every tick's decodes delay it.
        """
        if self._token_budget is not None:
            return PrefillBudget(self, self._token_budget or math.inf, units=None)
        unit_ms = self.duration_ms(1)
        if not streams_running:
            self._aim_ms = TARGET_TICK_MS
            return PrefillBudget(
                self, self._most_tokens, TARGET_TICK_MS * _UNHURRIED_TICKS / unit_ms
            )
        decode_ms = self._fixed_ms() + decode_units * unit_ms
        wanted_ms = max(waiting_units * _ADDED_MS_PER_WAITING_UNIT, _LEAST_ADDED_MS)
        added_ms = max(
            min(wanted_ms, TARGET_TICK_MS - decode_ms), decode_ms * _LEAST_SHARE_OF_DECODING
        )
        self._aim_ms = decode_ms + added_ms
        return PrefillBudget(self, self._most_tokens, added_ms / unit_ms)

    def duration_ms(self, units: float) -> float:
        return units * (self._unit_ms or _UNMEASURED_UNIT_MS)

    def observe(self, decode_units: float, prefill_units: float, elapsed_ms: float) -> None:
        if not prefill_units:
            self._decode_ticks.append((elapsed_ms, decode_units))
            return
        # The fixed cost may date from a busier time, and must not explain the whole tick.
        marginal_ms = max(elapsed_ms - self._fixed_ms(), elapsed_ms / 2, 1e-3)
        seen_ms, known_ms = marginal_ms / (decode_units + prefill_units), self._unit_ms
        if known_ms is None or (seen_ms > known_ms and elapsed_ms > self._aim_ms):
            self._unit_ms = seen_ms
        elif seen_ms < known_ms:
            self._unit_ms = 2 / (1 / known_ms + 1 / seen_ms)
        # Otherwise it was a small tick, whose poor rate is mostly the fixed cost of any tick.

    def _fixed_ms(self) -> float:
        """What decodes take beyond the cost of their units, mostly in waiting for the weights."""
        elapsed_ms, units = min(self._decode_ticks, default=(0.0, 0.0))
        return max(elapsed_ms - self.duration_ms(units), 0.0)


class PrefillBudget:
    """What is left of one tick's prefill. Without `units`, it is a plain count of tokens."""

    def __init__(self, pacer: PrefillPacer, tokens: float, units: float | None) -> None:
        self._pacer = pacer
        self._tokens = tokens
        self._units = units
        self.spent_units = 0.0

    def spend_rest(self) -> float:
        """Gives all that is left to work that is timed, not counted. Returns its milliseconds."""
        units = self._tokens if self._units is None else self._units - self.spent_units
        if not self._tokens or units <= 0:
            return 0
        duration_ms = self._pacer.duration_ms(units)
        if self._units is None:  # Even with no bound, an abort or an arrival must get its turn.
            duration_ms = min(duration_ms, TARGET_TICK_MS * _UNHURRIED_TICKS)
        self._tokens = 0
        self.spent_units += duration_ms / self._pacer.duration_ms(1)
        return duration_ms

    def spend(self, start: int, wanted: int) -> int:
        """How many of a request's `wanted` tokens, from position `start`, this tick takes."""
        granted = int(min(wanted, self._tokens))
        if self._units is not None and granted:
            affordable = self._pacer.tokens_for(start, max(self._units - self.spent_units, 0))
            allowed = min(affordable, int(self._tokens))
            if not self.spent_units:
                allowed = max(allowed, self._pacer.least_tokens)
            granted = wanted if wanted <= allowed * _STRETCH else allowed
        # Once a request is cut short, none behind it gets the crumbs.
        self._tokens = max(self._tokens - granted, 0) if granted == wanted else 0
        self.spent_units += self._pacer.chunk_cost(start, granted)
        return granted
