"""How many replicas to run, and where. Flags are read into it without importing Ray."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Scale:
    replicas: int = 1
    max_replicas: int = 1
    ray_address: str | None = None
    """None for a Ray of our own, on this machine."""
