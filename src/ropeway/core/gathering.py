"""The rule for holding a batch back: wait until it is full enough, or until a deadline."""


class Gathering:
    """Times one wait, from the first call of `is_ready` until a call returns True."""

    def __init__(self, enough: int, max_delay_s: float) -> None:
        self._enough = enough
        self._max_delay_s = max_delay_s
        self.deadline: float | None = None
        """When the current wait ends at the latest."""

    def is_ready(self, gathered: int, now: float) -> bool:
        if self.deadline is None:
            self.deadline = now + self._max_delay_s
        if gathered < self._enough and now < self.deadline:
            return False
        self.reset()
        return True

    def reset(self) -> None:
        """Forget the current wait, as when all that had gathered has left."""
        self.deadline = None
