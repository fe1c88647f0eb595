"""What the engine and the server need to know about a loaded model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ropeway.text.tokenizer import Tokenizer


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
