"""A model's quantized weights on disk, with all else that it takes to run without the originals.

Beside `NAME.weights` lies the folder `NAME.model`: a manifest, the config, the tokenizer, and the
small tensors, such as the norms' gains, which are not packed.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.machine import choose_instruction_set
from ropeway.compute.cpu.weight_cache import cache_folder
from ropeway.compute.program import Program, Weight, multiplied_matrices
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import SINGLE_FILE, Checkpoint, FileStamp
from ropeway.models.families.registry import record_program
from ropeway.models.loading.hub import SMALL_FILES
from ropeway.models.loading.options import QUANTIZATIONS

_log = logging.getLogger(__name__)

# Raise this with any change, outside the kernels, to how weights are quantized or laid out.
PACKING_VERSION = 4

_MANIFEST_FILE = "manifest.json"
_LEAST_MATRIX_SIDE = 16  # A narrower tensor is small, and may be read while a program is lowered.


@dataclass(frozen=True)
class QuantizedCopy:
    """A copy's manifest."""

    model: str
    """The Hub name, or the absolute path, of the originals."""
    quantize: str
    file_name: str
    packing: str
    """The layout of its weights, which one release's kernels read on one kind of CPU."""
    key_digest: str
    stamps: list[FileStamp]
    identity: str
    packed_shapes: dict[str, list[int]]
    """Empty if it needs its originals, as a GGUF file's copy does for the tokenizer."""
    file_digests: dict[str, str] = field(default_factory=dict)
    """Of the other files in its folder."""

    @property
    def name(self) -> str:
        return f"{self.model}:{self.quantize}"

    @property
    def path(self) -> Path:
        return cache_folder() / self.file_name

    @property
    def runs_alone(self) -> bool:
        is_current = self.packing == current_packing() and self.path.exists()
        return bool(self.packed_shapes) and is_current and self._has_whole_folder()

    def is_up_to_date(self, checkpoint: Checkpoint, key_digest: str) -> bool:
        """An edit to a chat template, say, leaves the weights good and the folder stale."""
        if self.key_digest != key_digest or not self.packed_shapes:
            return self.key_digest == key_digest
        copied = {name: digest for name, digest in self.file_digests.items() if name != SINGLE_FILE}
        originals = _digests(checkpoint.path, _small_files(checkpoint.path))
        return copied == originals and self._has_whole_folder()

    def _has_whole_folder(self) -> bool:
        digests = self.file_digests
        return bool(digests) and _digests(folder_of(self.path), digests) == digests


class CopyCheckpoint(Checkpoint):
    """A copy in the place of its originals. Of their matrices it has only the shapes."""

    def __init__(self, copy: QuantizedCopy, folder: Path | None = None) -> None:
        super().__init__(folder or folder_of(copy.path))
        self.copy = copy
        self.stamps = copy.stamps

    def __contains__(self, name: str) -> bool:
        return name in self.copy.packed_shapes or super().__contains__(name)

    def weight(self, name: str, *shape: int) -> Weight:
        if self.copy.packed_shapes.get(name) == list(shape):
            return Weight(name, shape, self._refuse_to_read)
        return super().weight(name, *shape)

    def stored_bytes(self, name: str, *shape: int) -> Callable[[], NoReturn]:
        return self._refuse_to_read

    def _refuse_to_read(self) -> NoReturn:
        copy = self.copy
        raise ModelLoadError(
            f"{copy.name} is damaged or out of date, and its originals are gone. Make it again "
            f"with: ropeway pull {copy.model} --quantize {copy.quantize}"
        )


def current_packing() -> str:
    return f"{PACKING_VERSION} {_native.KERNEL_VERSION} {choose_instruction_set()}"


def folder_of(weights_file: Path) -> Path:
    return weights_file.with_suffix(".model")


def source_name(model: str | os.PathLike[str]) -> str:
    """One spelling for a path's many."""
    path = Path(model).expanduser()
    is_path = path.exists() or not isinstance(model, str) or model.startswith(("/", ".", "~"))
    return str(path.resolve()) if is_path else os.fspath(model)


def read_copy(weights_file: Path) -> QuantizedCopy | None:
    """None if the file has no manifest that this release can read."""
    with suppress(OSError, ValueError, TypeError):
        fields = json.loads((folder_of(weights_file) / _MANIFEST_FILE).read_bytes())
        return QuantizedCopy(**fields | {"file_name": weights_file.name})
    return None


def copies_of(model: str | os.PathLike[str], quantize: str) -> list[QuantizedCopy]:
    """The newest comes first. Each revision and instruction set has its own."""
    files = sorted(cache_folder().glob(f"*-{quantize}-*.weights"), key=os.path.getmtime)[::-1]
    names = source_name(model), os.path.realpath(model)
    return [copy for copy in map(read_copy, files) if copy and copy.model in names]


def split_copy_name(
    model: str | os.PathLike[str], quantize: str | None
) -> tuple[str | os.PathLike[str], str | None]:
    """A model and its format, where `model` may be a copy's name, such as `MODEL:int8`."""
    source, _, tag = os.fspath(model).rpartition(":")
    if tag not in QUANTIZATIONS or not copies_of(source, tag):
        return model, quantize
    if quantize not in (None, tag):
        raise ModelLoadError(f"{model} is already {tag}. For {quantize}, name {source}.")
    return source, tag


def list_packed_shapes(checkpoint: Checkpoint, program: Program) -> dict[str, list[int]]:
    """A head that only repeats the embeddings is left out, or the two would be read to compare."""
    heads = {weight.name for m in multiplied_matrices(program.ops[-1]) for weight in m.weights}
    return {
        name: shape
        for name, shape in _used_shapes(checkpoint).items()
        if _is_matrix(name, shape) and (name in heads or not name.endswith("lm_head.weight"))
    }


def save_copy(copy: QuantizedCopy, checkpoint: Checkpoint) -> None:
    """Writes the folder. A failure only means that the originals are still needed."""
    try:
        with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
            folder = Path(scratch) / "new"
            folder.mkdir()
            if copy.packed_shapes:
                names = _save_unpacked(checkpoint, folder)
                copy = replace(copy, file_digests=_digests(folder, names))
                try:
                    record_program(CopyCheckpoint(copy, folder))
                except ModelLoadError:  # Its family looks into a matrix to tell what it is.
                    copy = replace(copy, packed_shapes={})
            (folder / _MANIFEST_FILE).write_text(json.dumps(asdict(copy)))
            shutil.rmtree(folder_of(copy.path), ignore_errors=True)
            folder.replace(folder_of(copy.path))
    except (OSError, SafetensorError) as error:
        _log.warning("%s will not run without its originals: %s", copy.name, error)


def _small_files(folder: Path) -> list[str]:
    files = {file for pattern in ("config.json", *SMALL_FILES) for file in folder.glob(pattern)}
    return sorted(str(file.relative_to(folder)) for file in files)


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Files that cannot be read are left out."""
    digests = {}
    for name in names:
        with suppress(OSError):
            digests[name] = xxhash.xxh3_128_hexdigest((folder / name).read_bytes())
    return digests


def _save_unpacked(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Returns the files' names."""
    names = _small_files(checkpoint.path)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(checkpoint.path / name, folder / name)
    tensors = {
        name: checkpoint.weight(name, *shape).read()
        for name, shape in _used_shapes(checkpoint).items()
        if not _is_matrix(name, shape)
    }
    save_file(tensors, folder / SINGLE_FILE)
    return [*names, SINGLE_FILE]


def _is_matrix(name: str, shape: list[int]) -> bool:
    """MPNet has a table of biases, which is never packed. MXFP4's two tensors always are."""
    if name.endswith(("_blocks", "_scales")):
        return True
    return "attention_bias" not in name and len(shape) > 1 and min(shape[-2:]) >= _LEAST_MATRIX_SIDE


def _used_shapes(checkpoint: Checkpoint) -> dict[str, list[int]]:
    shapes = {}
    for path in checkpoint.paths if checkpoint.path.is_dir() else ():
        with safe_open(path, "numpy") as file:
            for name in sorted(set(file.keys()).difference(checkpoint.unused_tensors())):
                shapes[name] = file.get_slice(name).get_shape()
    return shapes
