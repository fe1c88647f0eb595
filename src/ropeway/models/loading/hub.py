"""Finds a model's folder. The Hub is asked only for a model that this machine lacks."""

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint import sentence_transformers
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import INDEX_FILE, weight_files
from ropeway.models.checkpoint.refusals import (
    ADAPTER_FILE,
    refuse_adapter,
    refuse_quantized,
    refuse_unsupported_fields,
)
from ropeway.models.families.registry import is_encoder, require_family

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_VOCABULARY_FILES = ("tokenizer.json", "merges.txt", "tokenizer.model")
SMALL_FILES = [
    "generation_config.json",
    ADAPTER_FILE,
    INDEX_FILE,
    *_VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "*processor_config.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *sentence_transformers.FILE_PATTERNS,
]


def find_model_folder(
    model: str | os.PathLike[str], check: Callable[[str, Path], None] | None = None
) -> Path:
    """`model` is a folder, or else a Hub id. `check` sees a download before its weights."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise ModelLoadError(f"There is no model folder at {os.fspath(model)!r}.")
    return cached_snapshot(model) or _download(model, check)


def hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def cached_repository(hub_id: str) -> Path:
    """Reads the cache's documented layout, as importing the Hub client would slow every start."""
    return hub_cache() / f"models--{hub_id.replace('/', '--')}"


def cached_snapshot(hub_id: str) -> Path | None:
    repository = cached_repository(hub_id)
    main = repository / "refs/main"
    if not main.is_file():
        return None
    folder = repository / "snapshots" / main.read_text().strip()
    has_tokenizer = any((folder / name).exists() for name in _VOCABULARY_FILES)
    needed = [folder / "config.json", *weight_files(folder)]
    is_whole = has_tokenizer and all(path.exists() for path in needed)
    return folder if is_whole and _has_its_modules(folder) else None


def _has_its_modules(snapshot: Path) -> bool:
    """transformers fetches an embedder without the files that say how to pool."""
    name = sentence_transformers.MODULES_FILE
    if (snapshot / name).exists():
        try:
            modules = sentence_transformers.module_folders(snapshot)
        except ModelLoadError:  # No download would help, and loading it says why.
            return True
        needed = [path / "config.json" for kind, path in modules if kind != "Normalize"]
        needed += [path / "model.safetensors" for kind, path in modules if kind == "Dense"]
        return all(path.exists() for path in needed)
    config = Config.read(snapshot / "config.json")
    return not is_encoder(config) or sentence_transformers.is_classifier(config)


def _download(hub_id: str, check: Callable[[str, Path], None] | None) -> Path:
    from huggingface_hub import file_exists, snapshot_download

    _log.info("Fetching %s from the Hugging Face Hub", hub_id)
    with explaining_hub_errors(hub_id):
        # The rest comes from the config's commit, even if `main` moves or a mirror lists another.
        folder = _download_checked_config(hub_id).parent
        snapshot_download(hub_id, revision=folder.name, allow_patterns=SMALL_FILES)
        refuse_adapter(folder)
        sentence_transformers.module_folders(folder)  # It refuses those of unknown kinds.
        # Weights come last, so that a snapshot which has them has everything.
        weights = [str(path.relative_to(folder)) for path in weight_files(folder)]
        if check and any(file_exists(hub_id, name, revision=folder.name) for name in weights):
            check(hub_id, folder)
        snapshot_download(hub_id, revision=folder.name, allow_patterns=weights)
    if not any(path.exists() for path in weight_files(folder)):
        raise ModelLoadError(
            f"{hub_id} has no safetensors weights. Ropeway never loads pickles, such as "
            "pytorch_model.bin."
        )
    return folder


def _download_checked_config(hub_id: str) -> Path:
    """Nobody should wait for gigabytes that will be refused."""
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(hf_hub_download(hub_id, "config.json"))
    except errors.RemoteEntryNotFoundError:
        with suppress(errors.RemoteEntryNotFoundError):
            refuse_adapter(Path(hf_hub_download(hub_id, ADAPTER_FILE)).parent)
        raise ModelLoadError(f"{hub_id} has no config.json.") from None
    require_supported(path)
    return path


def require_supported(path: Path) -> None:
    """Raises `ModelLoadError` for a config.json that shows a model which cannot run."""
    config = Config.read(path)
    require_family(config)
    refuse_quantized(config)
    refuse_unsupported_fields(config)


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
        raise ModelLoadError(
            f"{hub_id} is not a folder, and could not be fetched from the Hugging Face Hub: "
            f"{_briefly(error)}."
        ) from error


def _briefly(error: BaseException) -> str:
    """The client wraps the cause in paragraphs of advice."""
    from huggingface_hub import errors, is_offline_mode

    if is_offline_mode():
        return "HF_HUB_OFFLINE is set"
    while error.__cause__ and not isinstance(error, errors.HfHubHTTPError):
        error = error.__cause__
    if not isinstance(error, errors.HfHubHTTPError):
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    status = error.response.status_code
    advice = ". Check the spelling, and HF_TOKEN" if status in (401, 403, 404) else ""
    return f"HTTP {status}{advice}"
