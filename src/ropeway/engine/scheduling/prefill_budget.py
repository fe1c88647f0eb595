"""Chunked prefill's budget: how much of it a tick may hold, so that streams keep flowing.

Cost is counted in units of one token at the start of a context; deeper in, a token costs more,
since it attends to all before it. The one thing learned is how many units fit in a tick.
"""

import math

TARGET_TICK_MS = 180.0
"""On a shared machine an odd tick takes 1.6 times its forecast, and no pause may pass 300 ms."""

_UNHURRIED_TICKS = 4  # with no stream running, an urgent arrival waits no longer than so many
_UNMEASURED_UNITS = 64.0
_LEAST_TOKENS = 8  # with the share below, keeps prompts moving when decoding alone fills a tick
_LEAST_SHARE = 0.2
_STRETCH = 1.1  # to finish a prompt, since its last few tokens would cost a pass over the weights


class PrefillPacer:
    """A cost model that learns from committed ticks, and opens each new tick's budget."""

    def __init__(
        self, token_budget: int | None, attention_break_even_tokens: int, full_speed_tokens: int
    ) -> None:
        self._most_tokens = full_speed_tokens
        self._token_budget = token_budget
        self._break_even = attention_break_even_tokens
        self._units_per_tick: float | None = None

    def cost(self, token_count: int, position_sum: float) -> float:
        return token_count + position_sum / self._break_even

    def chunk_cost(self, start: int, token_count: int) -> float:
        return self.cost(token_count, token_count * (start + token_count / 2))

    def tokens_for(self, start: int, units: float) -> int:
        """The inverse of `chunk_cost`."""
        depth = self._break_even + start
        return int(math.sqrt(depth * depth + 2 * self._break_even * units) - depth)

    def open_budget(self, decode_units: float, *, streams_running: bool) -> "PrefillBudget":
        if self._token_budget is not None:
            return PrefillBudget(self, self._token_budget or math.inf, units=None)
        units = self._units_per_tick or _UNMEASURED_UNITS
        if not streams_running:
            return PrefillBudget(self, self._most_tokens, units * _UNHURRIED_TICKS)
        return PrefillBudget(
            self, self._most_tokens, max(units - decode_units, units * _LEAST_SHARE)
        )

    def duration_ms(self, units: float) -> float:
        return TARGET_TICK_MS * units / (self._units_per_tick or _UNMEASURED_UNITS)

    def observe(self, units: float, elapsed_ms: float) -> None:
        """Learn from a tick that held prefill."""
        fitting = units * TARGET_TICK_MS / max(elapsed_ms, 1e-3)
        known = self._units_per_tick
        if known is None or (fitting < known and elapsed_ms > TARGET_TICK_MS):
            self._units_per_tick = fitting
        elif fitting > known:
            self._units_per_tick = (known + fitting) / 2
        # Otherwise it was a small tick, whose poor rate is mostly the fixed cost of any tick.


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
                allowed = max(allowed, _LEAST_TOKENS)
            granted = wanted if wanted <= allowed * _STRETCH else allowed
        # Once a request is cut short, none behind it gets the crumbs.
        self._tokens = max(self._tokens - granted, 0) if granted == wanted else 0
        self.spent_units += self._pacer.chunk_cost(start, granted)
        return granted
