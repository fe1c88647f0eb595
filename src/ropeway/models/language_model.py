"""What the engine and the server need to know about a loaded model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ropeway.core.errors import InvalidRequestError
from ropeway.text.tokenizer import Tokenizer

Task = Literal["generation", "embedding", "reranking"]


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """The publisher's generation settings, which stand in for whatever a request leaves unset."""

    eos_token_ids: tuple[int, ...] = ()
    sampling: Mapping[str, float] = field(default_factory=dict)
    """Those of `SAMPLING_FIELDS` that it sets."""
    max_tokens: int | None = None
    min_tokens: int = 0
    stop_strings: tuple[str, ...] = ()
    banned_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Pooler:
    """What an embedder or a reranker takes, and what it gives."""

    task: Task
    width: int
    """Of a vector. A reranker's is its score alone."""
    normalizes: bool
    prompts: Mapping[str, str]
    """By name. One goes before each text."""
    default_prompt_name: str | None
    pools_prompt: bool
    pools_last_token: bool
    lowercases: bool
    is_causal: bool
    has_token_types: bool


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter that a model's executor holds."""

    number: int
    digest: bytes
    """Of what it adds to the weights, whatever its name and place."""


@dataclass(frozen=True, slots=True)
class LanguageModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    """Prompt and output together. Never more than the KV pool holds."""
    generation_defaults: GenerationDefaults
    fingerprint: Callable[[], bytes] | None = None
    """Equal for two models only if each may use the other's KV pages and state slots. Its first
    call for a checkpoint reads all the weights."""
    identity: Callable[[], bytes] | None = None
    """Of the weights' files alone, so it outlasts an upgrade. Token ids are saved under it."""
    pooler: Pooler | None = None
    """Set if it gives vectors, and generates nothing."""
    adapters: Mapping[str, Adapter] = field(default_factory=dict)

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generation"

    def require_adapter(self, name: str) -> None:
        if name not in self.adapters:
            loaded = ", ".join(map(repr, self.adapters)) or "none"
            message = f"The adapter {name!r:.200} does not exist. This model has {loaded}."
            raise InvalidRequestError(message, "adapter")

    def require_task(self, task: Task) -> None:
        if task != self.task:
            raise InvalidRequestError(f"This model is for {self.task}, not {task}.", "model")
