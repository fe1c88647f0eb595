"""Tells a forked child from its parent, whose objects it inherits without their threads."""

import os

from ropeway.core.errors import EngineClosedError

_fork_depth = 0  # Counted here, since `os.getpid` would be a system call for every token.


def _count_fork() -> None:
    global _fork_depth
    _fork_depth += 1


os.register_at_fork(after_in_child=_count_fork)


class ForkGuard:
    """Detects use from a fork of the process that made it. `name` goes into the error."""

    __slots__ = ("_fork_depth", "_name")

    def __init__(self, name: str) -> None:
        self._name = name
        self._fork_depth = _fork_depth

    @property
    def is_forked(self) -> bool:
        return self._fork_depth != _fork_depth

    def check(self) -> None:
        """Raise in a forked child. Call it before locking or waiting, which could last for ever."""
        if self._fork_depth != _fork_depth:
            raise EngineClosedError(
                f"This {self._name} was made before the process forked, and threads do not survive "
                "a fork. Make it in the child, or use multiprocessing's 'spawn' start method."
            )
