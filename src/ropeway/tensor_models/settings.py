"""How a model repository is served. It imports little, so that it is cheap to make in vain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ropeway.storage.directory import StateDirectory


@dataclass(frozen=True, slots=True)
class OnnxFile:
    """A model with no folder and no configuration. It is named after its file."""

    path: Path
    states: Mapping[str, str] = field(default_factory=dict)
    """For each input that is a state, the output that it comes from."""
    constants: Mapping[str, str] = field(default_factory=dict)
    """Inputs that the server supplies, as JSON."""
    max_idle_s: float = 600.0


@dataclass(frozen=True, slots=True)
class RepositorySettings:
    folders: Sequence[Path]
    explicit_control: bool = False
    """Whether clients may load and unload. If so, only `startup_models` load at the start."""
    startup_models: Sequence[str] = ()
    files: Sequence[OnnxFile] = ()
    """Loaded at the start, whoever has control."""
    exit_on_error: bool = True
    exit_timeout_s: float = 30.0
    max_backlog: int = 1024
    aging_s: float = 30.0
    callers: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """Each API key's id and secret."""
    callers_may_change: bool = False
    state_directory: "StateDirectory | None" = None
