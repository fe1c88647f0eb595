"""An image in a prepared request."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class PromptImage:
    """An image's file, which is known to decode. It is decoded again only if the tower needs it."""

    file: bytes = field(repr=False)
    digest: bytes
    """Of the file, and of how it is made into tiles."""
    grids: tuple[tuple[int, int], ...]
    """Each tile's rows and columns of tokens. A tile is one run of image tokens in the prompt."""
