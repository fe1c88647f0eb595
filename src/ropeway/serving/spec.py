"""What a server is told to serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ropeway.engine.settings import ModelSettings


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """One model of a server: how it is loaded, what clients call it, and its requests' defaults."""

    settings: ModelSettings
    names: Sequence[str]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, float] = field(default_factory=dict)
    """Takes the place of the publisher's defaults."""
    keep_alive_s: float | None = None
    """How long it stays loaded when idle. None pins a server's only model: it is loaded at the
    start, and for good."""

    @property
    def name(self) -> str:
        """The name in metrics and logs."""
        return self.names[0]

    @property
    def adapter_names(self) -> Sequence[str]:
        """Clients ask for these as models too."""
        return list(self.settings.lora or ())

    @property
    def is_pinned(self) -> bool:
        return self.keep_alive_s is None

    def for_model(self, model: str) -> "ModelSpec":
        """The same settings for another model, under its own name."""
        return replace(self, settings=replace(self.settings, model=model), names=[model])
