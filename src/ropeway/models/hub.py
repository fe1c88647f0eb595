"""Finds a model's folder. The Hub is asked only for a model that this machine lacks."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint import INDEX_FILE, weight_files

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


def find_model_folder(model: str | os.PathLike[str]) -> Path:
    """`model` is a folder, or else a Hub id."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise ModelLoadError(f"There is no model folder at {os.fspath(model)!r}.")
    return _cached_snapshot(model) or _download(model)


def cached_repository(hub_id: str) -> Path:
    """Reads the cache's documented layout, as importing the Hub client would slow every start."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) / f"models--{hub_id.replace('/', '--')}"


def _cached_snapshot(hub_id: str) -> Path | None:
    repository = cached_repository(hub_id)
    main = repository / "refs/main"
    if not main.is_file():
        return None
    folder = repository / "snapshots" / main.read_text().strip()
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "merges.txt").exists()
    needed = [folder / "config.json", *weight_files(folder)]
    return folder if has_tokenizer and all(path.exists() for path in needed) else None


def _download(hub_id: str) -> Path:
    from huggingface_hub import snapshot_download

    _log.info("Fetching %s from the Hugging Face Hub", hub_id)
    with explaining_hub_errors(hub_id):
        # Weights come last, so that a snapshot which has them has everything.
        folder = Path(snapshot_download(hub_id, allow_patterns=_SMALL_FILES))
        weights = [str(path.relative_to(folder)) for path in weight_files(folder)]
        snapshot_download(hub_id, revision=folder.name, allow_patterns=weights)
    return folder


@contextmanager
def explaining_hub_errors(hub_id: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelLoadError(
            f"{hub_id} is gated: accept its terms on huggingface.co, then set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise ModelLoadError(
            f"{hub_id} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling, or set HF_TOKEN if it is private."
        ) from None
    except ModelLoadError:
        raise
    except Exception as error:  # The client lets its HTTP library's own errors through.
        cause = " ".join(str(error).split())
        raise ModelLoadError(
            f"{hub_id} is not a folder, and could not be fetched from the Hugging Face Hub: {cause}"
        ) from error
