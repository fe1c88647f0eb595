"""The request and the result of a model that gives a vector for each text, and no tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class EncodedText(NamedTuple):
    """One input's tokens: a text to embed, or a query and a document to score."""

    token_ids: Sequence[int]
    type_ids: Sequence[int] = ()
    """Empty, or which half of a pair each token belongs to."""
    unpooled_count: int = 0
    """How many of its first tokens are read, but left out of the pooling."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingRequest(PreparedRequest):
    """A request that only reads its texts. Of its other fields, `priority` and `caller` count."""

    texts: Sequence[EncodedText]
    dimensions: int | None = None
    """How many of each vector's first dimensions to keep."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingResult(GenerationResult):
    """How a `PoolingRequest` ended. Its one choice is empty."""

    vectors: "NDArray[np.float32]"
    """A row for each text: its embedding, or its score alone."""
