"""A GGUF file's metadata, read as llama.cpp reads it."""

from typing import Any

from ropeway.core.errors import ModelLoadError
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.models.checkpoint.config import Config

_ROPE_TYPES = {"none": "default", "linear": "linear", "yarn": "yarn"}
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}  # if not the name


class Settings(Config):
    """The keys that start with the architecture's name, without it."""

    def __init__(self, metadata: Config) -> None:
        self._prefix = prefix = f"{metadata.fields['general.architecture']}."
        own = {
            k.removeprefix(prefix): v for k, v in metadata.fields.items() if k.startswith(prefix)
        }
        super().__init__(metadata.path, own)
        self._metadata = metadata

    def refusal(self, name: str, rule: str) -> ModelLoadError:
        return self._metadata.refusal(self._prefix + name, rule)

    def by_layer(self, name: str, default: int | None = None) -> list[int]:
        """A size or a flag that is given for each layer, or once for all."""
        values, count = self.fields.get(name), self.size("block_count")
        if not isinstance(values, list):
            return [self.size(name, default, minimum=0)] * count
        if len(values) != count or not all(isinstance(v, int) and v >= 0 for v in values):
            raise self.refusal(name, f"must be a whole number, or a list of {count}")
        return [int(value) for value in values]

    def rope(self) -> dict[str, Any]:
        """`rope_parameters`. For most architectures llama.cpp heeds none of the `yarn_*` keys that
        its converter writes. It takes a factor or a length of 0 for none."""
        older_factor = self.number("rope.scale_linear", 0)
        fields = {
            "rope_type": self.choice("rope.scaling.type", _ROPE_TYPES, "linear"),
            "rope_theta": self.number("rope.freq_base", 10_000),
            "factor": self.number("rope.scaling.factor", older_factor) or 1,
            "attn_factor": self.positive("rope.scaling.attn_factor", 1),
        }
        if fields["factor"] == 1:
            fields["rope_type"] = "default"
        if length := self.size("rope.scaling.original_context_length", 0, minimum=0):
            fields["original_max_position_embeddings"] = length
        return fields


def sampling_fields(metadata: Config) -> dict[str, Any]:
    """What generation_config.json would have said. Rounding turns a float32 back into 0.7."""
    neutral = {"mirostat": 0, "xtc_probability": 0}
    if metadata.number("general.sampling.penalty_repeat", 1) != 1:
        neutral["penalty_last_n"] = -1  # The whole text.
    metadata.refuse_unless_neutral({f"general.sampling.{key}": neutral[key] for key in neutral})
    return {"suppress_tokens": metadata.fields.get("tokenizer.ggml.suppress_tokens")} | {
        name: round(value, 6) if isinstance(value, float) else value
        for name in SAMPLING_FIELDS
        if (value := metadata.fields.get(f"general.sampling.{_SAMPLING_KEYS.get(name, name)}"))
        is not None
    }
