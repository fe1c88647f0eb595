"""What the engine and the server need to know about a loaded model."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import tokenizers

from ropeway.core.errors import InvalidRequestError, ModelLoadError
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.models.vision.processor import ImageProcessor
from ropeway.text.tokenizer import Tokenizer

Task = Literal["generation", "embedding", "reranking"]

PIPELINE_VERSION = 1
"""Raise it with any change to the tokens, grammar or reply that an equal request gets."""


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

    def in_effect(self) -> list[object]:
        """Equal for two that treat every request alike, however they are spelled."""
        numbers = [float(self.sampling.get(n, f.default)) for n, f in SAMPLING_FIELDS.items()]
        sets = (self.eos_token_ids, self.stop_strings, self.banned_token_ids)
        return [numbers, self.max_tokens, self.min_tokens, *(sorted({*each}) for each in sets)]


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
    adapts_tower: bool = False
    """It has terms for the vision tower too, which are not applied."""


@dataclass(frozen=True, slots=True)
class LanguageModel:
    name: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    """Prompt and output together. Never more than the KV pool holds."""
    generation_defaults: GenerationDefaults
    fingerprint: Callable[[], bytes] | None = None
    """Of all that decides the logits, and so the KV pages and state slots, for given tokens."""
    identity: Callable[[], bytes] | None = None
    """Of the weights' files alone, so it outlasts an upgrade. Token ids are saved under it."""
    pooler: Pooler | None = None
    """Set if it gives vectors, and generates nothing."""
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    image_processor: ImageProcessor | None = None
    """Set if it reads images."""
    text_digest: bytes = b""
    """Of the files that turn text into tokens and back."""

    def system_fingerprint(
        self, adapter: str | None = None, *, has_grammar: bool = False
    ) -> str | None:
        """Names all that decides the answer to a request. None if the weights have no digest.

        A context follows from the memory, and only cuts a generated answer short. But it decides
        the vector of a text that is truncated.
        """
        try:
            logits = self.fingerprint() if self.fingerprint else None
        except ModelLoadError:
            return None
        if logits is None:
            return None
        term = self.adapters[adapter].digest if adapter else b""
        images = [self.image_processor.digest] if self.image_processor else []
        digests = (each.hex() for each in (logits, self.text_digest, term, *images))
        settings = self.max_model_len if self.pooler else self.generation_defaults.in_effect()
        versions = [PIPELINE_VERSION, tokenizers.__version__]
        if has_grammar:
            import llguidance  # Few requests need it.

            versions.append(llguidance.__version__)
        return fingerprint_of(versions, *digests, settings)

    def with_sampling_defaults(self, sampling: Mapping[str, float]) -> Self:
        """These take the place of the publisher's."""
        published = self.generation_defaults
        defaults = replace(published, sampling={**published.sampling, **sampling})
        return replace(self, generation_defaults=defaults)

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generation"

    def require_adapter(self, name: str) -> None:
        if name not in self.adapters:
            loaded = ", ".join(map(repr, self.adapters)) or "none"
            message = f"The adapter {name!r:.200} does not exist. This model has {loaded}."
            raise InvalidRequestError(message, "adapter")

    def require_known_ids(self, token_ids: Sequence[int], field: str, name: str = "") -> None:
        """`name` is the part of `field` that has them, if not all of it."""
        for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= extreme < self.vocab_size:
                raise InvalidRequestError(
                    f"{name or field} has the token id {extreme}, but this model's ids run from 0 "
                    f"to {self.vocab_size - 1}.",
                    field,
                )

    def require_images(self) -> tuple[ImageProcessor, int]:
        """Its rules for images, and the id of their tokens."""
        if not (processor := self.image_processor):
            raise InvalidRequestError("This model reads only text.", "messages")
        return processor, self.tokenizer.added_token_ids[processor.image_token]

    def require_task(self, task: Task) -> None:
        if task != self.task:
            raise InvalidRequestError(f"This model is for {self.task}, not {task}.", "model")


def fingerprint_of(*parts: object) -> str:
    """A `system_fingerprint` that stands for this JSON."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return "fp_" + hashlib.sha256(text.encode()).hexdigest()[:20]
