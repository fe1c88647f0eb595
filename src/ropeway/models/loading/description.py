"""What the engine is told of a model, with the digests of all that decides its answers."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Event

import xxhash

from ropeway.compute.cpu.weight_cache import cache_folder
from ropeway.compute.program import Program
from ropeway.core.cancellation import raise_if_cancelled, run_until
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import INDEX_FILE, Checkpoint, FileStamp
from ropeway.models.families.rope import rotations
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.generation_config import read_generation_defaults
from ropeway.models.loading.hub import SMALL_FILES
from ropeway.models.loading.pooler import read_pooler
from ropeway.models.loading.quantized_copy import CopyCheckpoint
from ropeway.text.tokenizer import Tokenizer

_FILE_DIGEST_BYTES = 16
_READ_BYTES = 1 << 18
# They say how a config was saved, and nothing of the model.
_IDLE_FIELDS = {"_name_or_path", "transformers_version", "use_cache"}


@contextmanager
def digesting(checkpoint: Checkpoint) -> Iterator[Callable[[], bytes]]:
    """Works out `identity_of` on a thread that ends with the block, so the files may go after it.

    If the block fails, the work is called off.
    """
    cancelled = Event()
    with ThreadPoolExecutor(1, "ropeway-digest") as thread:
        try:
            identity = thread.submit(run_until, cancelled, partial(identity_of, checkpoint))
            yield identity.result
            wait([identity])
        finally:
            cancelled.set()


def describe(
    name: str,
    checkpoint: Checkpoint,
    identity: Callable[[], bytes],
    program: Program,
    tokenizer: Tokenizer,
    max_model_len: int,
    arithmetic: Sequence[object],
) -> LanguageModel:
    """`arithmetic` has the formats and the kernels: all but the model that decides its bits.

    The result keeps neither the checkpoint nor the weights alive.
    """
    config = {k: v for k, v in checkpoint.config.fields.items() if k not in _IDLE_FIELDS}
    decisive = [config, rotations(program), arithmetic]
    return LanguageModel(
        name,
        tokenizer,
        program.vocab_size,
        max_model_len,
        read_generation_defaults(checkpoint, tokenizer.eos_token_id, program.vocab_size),
        partial(_fingerprint, json.dumps(decisive, sort_keys=True), identity),
        identity,
        read_pooler(checkpoint, program) if program.pools else None,
        text_digest=_text_digest(checkpoint),
    )


def identity_of(checkpoint: Checkpoint) -> bytes:
    """A digest of the weights' files. A stored format: later releases find sequences by it."""
    if isinstance(checkpoint, CopyCheckpoint):
        return bytes.fromhex(checkpoint.copy.identity)
    try:
        digests = b"".join(map(_file_digest, checkpoint.paths, checkpoint.stamps))
    except OSError as error:
        raise ModelLoadError(
            f"The state directory needs a digest of the weights, which cannot be made: {error}. "
            "Load the model again once its files are readable and no longer changing."
        ) from error
    return hashlib.sha256(digests).digest()


def _fingerprint(settings: str, identity: Callable[[], bytes]) -> bytes:
    return hashlib.sha256(settings.encode() + identity()).digest()


def _text_digest(checkpoint: Checkpoint) -> bytes:
    """Of the tokenizer's, templates' and pooling's files. A GGUF file has them in its identity."""
    folder, digest = checkpoint.path, xxhash.xxh3_128()
    # What counts of the generation config is in the model's defaults.
    patterns = set(SMALL_FILES) - {"generation_config.json", INDEX_FILE}
    for file in sorted({file for pattern in patterns for file in folder.glob(pattern)}):
        with suppress(OSError):  # What can't be read has had no say.
            contents = file.read_bytes()
            digest.update(f"{file.relative_to(folder)} {len(contents)} ".encode())
            digest.update(contents)
    return digest.digest()


def _file_digest(path: Path, stamp: FileStamp) -> bytes:
    """A digest of the contents, so that a copy matches. They are read once for each stamp."""
    note = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(json.dumps(stamp).encode())
    _require_unchanged(path, stamp)
    with suppress(OSError):
        if len(noted := note.read_bytes()) == _FILE_DIGEST_BYTES:
            return noted
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            raise_if_cancelled()
            digest.update(data)
    _require_unchanged(path, stamp)
    with suppress(OSError):  # It costs the next start some time, and nothing else.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_bytes(digest.digest())
    return digest.digest()


def _require_unchanged(path: Path, stamp: FileStamp) -> None:
    if FileStamp.of(path) != stamp:
        raise OSError(f"{path} has changed since it was loaded")
