"""The sampling fields, each declared once with its range and default.

Requests, every dialect's wire schema and a checkpoint's defaults follow from `SamplingParams`. A
field reaches the kernels under the same name, in `compute.batch.Sampling`.
"""

from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ropeway.core.options import Range

_LARGEST_FLOAT32 = 3.4e38


class SamplingField(NamedTuple):
    """The declaration of one number that the sampler reads."""

    range: Range
    default: float
    in_checkpoint: bool
    """Whether a request leaves it None, and the checkpoint's value comes before `default`."""


def _declare(range_: Range, default: float, *, in_checkpoint: bool = True) -> Any:
    declared = SamplingField(range_, default, in_checkpoint)
    return field(default=None if in_checkpoint else default, metadata={"sampling": declared})


_SHARE = Range(float, 0, 1, "a number from 0 to 1")
_PENALTY = Range(float, -2, 2, "a number from -2 to 2")


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingParams:
    """How logits become a token: the sampler's part of a `GenerationRequest`."""

    # A checkpoint that says nothing of sampling gets the default of OpenAI's API.
    temperature: float | None = _declare(
        Range(float, 0, _LARGEST_FLOAT32, "a finite number, 0 or more"), 1.0
    )
    """How random sampling is. 0 takes the likeliest token. Unset, the model's own."""
    top_p: float | None = _declare(_SHARE, 1.0)
    """Samples among the likeliest tokens that add up to this probability. Unset, the model's
    own."""
    top_k: int | None = _declare(
        Range(int, -1, float("inf"), "a positive integer, or 0 or -1 for no limit"), 0
    )
    """Samples among this many of the likeliest tokens. Unset, the model's own."""
    min_p: float | None = _declare(_SHARE, 0.0)
    """Leaves out tokens with less than this share of the likeliest's probability. Unset, the
    model's own."""
    repetition_penalty: float | None = _declare(
        Range(float, 1e-3, 1e3, "a number from 0.001 to 1000"), 1.0
    )
    """Above 1, discourages tokens that are anywhere in the context. Unset, the model's own."""
    presence_penalty: float = _declare(_PENALTY, 0.0, in_checkpoint=False)
    """Taken from the logit of each token that the answer already has."""
    frequency_penalty: float = _declare(_PENALTY, 0.0, in_checkpoint=False)
    """Taken from a token's logit for each time that the answer has it."""


SAMPLING_FIELDS: dict[str, SamplingField] = {
    declared.name: declared.metadata["sampling"] for declared in fields(SamplingParams)
}
