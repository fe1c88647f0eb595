"""What the engine and the server need to know about a loaded model."""

from collections.abc import Callable
from dataclasses import dataclass

from ropeway.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """The publisher's generation settings, which stand in for whatever a request leaves unset."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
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
