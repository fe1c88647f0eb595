"""How many replicas to run, and where. It imports nothing, so that flags can be read without Ray."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scale:
    replicas: int = 1
    max_replicas: int = 1
    ray_address: str | None = None
    """None for a Ray of our own, on this machine."""
