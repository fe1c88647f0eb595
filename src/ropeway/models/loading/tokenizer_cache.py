"""Tokenizers that are still in use, so that loading their model again need not rebuild them."""

from weakref import WeakValueDictionary

from ropeway.models.checkpoint.folder import Checkpoint, FileStamp
from ropeway.text.tokenizer import Tokenizer

_ALIVE = WeakValueDictionary[frozenset[tuple[str, FileStamp]], Tokenizer]()


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """The same object for as long as someone holds it, and none of the model's files changes."""
    path = checkpoint.path
    try:
        files = [*path.glob("*"), *path.glob("additional_chat_templates/*")] or [path]
        stamps = frozenset((file.name, FileStamp.of(file)) for file in files)
    except OSError:  # Such as a link to nowhere, which may be none of the tokenizer's business.
        return checkpoint.read_tokenizer()
    if (tokenizer := _ALIVE.get(stamps)) is None:
        tokenizer = _ALIVE[stamps] = checkpoint.read_tokenizer()
    return tokenizer
