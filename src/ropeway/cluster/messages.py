"""The orders that the router gives a replica, and what the replica streams back for each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from prometheus_client.core import Metric

from ropeway.core.errors import RopewayError
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult, TokenChunk
from ropeway.core.sequence import SequenceId
from ropeway.models.language_model import LanguageModel
from ropeway.server.dashboard.routes import Poll
from ropeway.tensor_models.request import Phases, Response
from ropeway.tensor_models.statistics import Timing

ModelKey = tuple[str, str]
"""A name and a version."""


@dataclass(slots=True)
class Failure:
    """An error in parts. Pickle would call its constructor with the wrong arguments."""

    kind: type[RopewayError]
    message: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: RopewayError) -> Self:
        return cls(type(error), str(error), vars(error))

    def error(self) -> RopewayError:
        error = self.kind.__new__(self.kind, self.message)
        vars(error).update(self.fields)
        return error


@dataclass(slots=True)
class Generate:
    """Answered with `Progress`. With a `choice`, only that one goes on, after its `token_ids`."""

    model: str
    request: PreparedRequest
    request_id: str
    choice: int | None = None
    token_ids: Sequence[int] = ()


@dataclass(slots=True)
class Progress:
    """The first says that the request is running. The last chunk comes with the result."""

    chunks: Sequence[TokenChunk] = ()
    result: GenerationResult | None = None


@dataclass(slots=True)
class LoadModel:
    """Answered with a `LoadedModel`. Without a slot it only fails, or raises `NoRoomError`."""

    name: str
    has_slot: bool = True


@dataclass(slots=True)
class LoadedModel:
    model: LanguageModel
    memory_bytes: int


@dataclass(slots=True)
class UnloadModel:
    name: str


@dataclass(slots=True)
class Identify:
    """Answered with a language model's identity, if it has one and sequences are saved."""

    name: str


@dataclass(slots=True)
class ReleaseCache:
    key: str
    salt: str | None


@dataclass(slots=True)
class Infer:
    """Answered with `Inferred`, or refused with a `Failure`, which has changed nothing."""

    model: ModelKey
    fields: dict[str, Any]
    """Of a `Request`."""


@dataclass(slots=True)
class Inferred:
    """With no response, it says only that the request was accepted."""

    response: Response | None = None
    failure: Failure | None = None
    """In place of the response's error."""
    is_backlogged: bool = False
    rows: int = 1
    compute_s: float = 0.0
    phases: Phases | None = None


@dataclass(slots=True)
class Abandon:
    model: ModelKey
    sequence_id: SequenceId


@dataclass(slots=True)
class FindEnded:
    """Answered with those of the ids that no model has, live or saved."""

    sequence_ids: Sequence[SequenceId]


@dataclass(slots=True)
class Stop:
    """Closes the model repository. Fails if a sequence that was to be saved has not been."""


@dataclass(slots=True)
class Control:
    """Loads or unloads a model. Answered with a `Catalogue`."""

    id: str
    name: str
    loads: bool
    config_json: str | None = None
    with_steps: bool = False


@dataclass(slots=True)
class Describe:
    """Answered with a `Catalogue`."""


@dataclass(slots=True)
class Listing:
    config: bytes
    is_stateful: bool
    saves_sequences: bool


@dataclass(slots=True)
class Catalogue:
    listings: dict[ModelKey, Listing]
    index: list[dict[str, str]]


@dataclass(slots=True)
class Watch:
    """Answered with a `Report` every so often, for ever, once the replica has caught up.

    Ray lets a replica's calls end before it stops it, so this one also keeps a replica that is
    scaled away for as long as the router has a use for it.
    """

    controls: Sequence[Control]


@dataclass(slots=True)
class ModelState:
    is_ready: bool
    sequence_counts: dict[str, int]
    new_executions: dict[int, Timing]
    """Since the last report, by batch size."""


@dataclass(slots=True)
class Report:
    cache_tokens: int
    is_ready: bool
    has_live_sequences: bool
    index: list[dict[str, str]]
    models: dict[ModelKey, ModelState] = field(default_factory=dict)
    metrics: Sequence[Metric] = ()
    fingerprints: dict[str, str | None] = field(default_factory=dict)
    """Of the language models that it has loaded, by name."""
    directory_id: str | None = None
    """Of its state directory, which outlasts it."""


@dataclass(slots=True)
class ShowDashboard:
    """Answered with the content of `/dashboard/state`."""

    poll: Poll


Order = (
    Generate
    | LoadModel
    | UnloadModel
    | Identify
    | ReleaseCache
    | Infer
    | Abandon
    | FindEnded
    | Stop
    | Control
    | Describe
    | Watch
    | ShowDashboard
)
