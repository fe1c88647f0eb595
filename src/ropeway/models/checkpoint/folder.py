"""A folder of safetensors weights and their config, as transformers saves it."""

import json
import math
import mmap
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ropeway.compute.program import Weight
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.refusals import VISION_TENSOR, refuse_adapter, refuse_quantized
from ropeway.models.checkpoint.sentence_transformers import MODULES_FILE
from ropeway.text.tokenizer import Tokenizer

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

DTYPES: dict[str, Any] = {
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
}


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the checkpoint should have, whether it does or not."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [folder / SINGLE_FILE]
    shards = Config.read(folder / INDEX_FILE).section("weight_map").fields.values()
    return [folder / name for name in sorted({str(shard) for shard in shards})]


def map_bytes(path: Path, offset_bytes: int, byte_count: int) -> NDArray[np.uint8]:
    """Part of a file in a mapping of its own, which leaves our memory once it is dropped."""
    lead_bytes = offset_bytes % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        mapping = mmap.mmap(
            file.fileno(),
            lead_bytes + byte_count,
            access=mmap.ACCESS_READ,
            offset=offset_bytes - lead_bytes,
        )
    return np.frombuffer(mapping, np.uint8, byte_count, lead_bytes)


class FileStamp(NamedTuple):
    """A file's identity, which changes when anything writes to it or replaces it."""

    real_path: str
    size_bytes: int
    modified_ns: int
    changed_ns: int
    """Unlike the time above, no program can set this one."""

    @classmethod
    def of(cls, path: Path) -> "FileStamp":
        stat = path.stat()
        return cls(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset_bytes: int
    dtype: str
    shape: tuple[int, ...]

    def require(
        self, name: str, shape: tuple[int, ...], dtypes: Collection[str], reason: str
    ) -> None:
        """`reason` ends the error for another shape, and has `{}` for the right one."""
        if self.shape != shape:
            raise ModelLoadError(
                f"{self.path}: {name} has the shape {list(self.shape)}, but "
                + reason.format(list(shape))
            )
        if self.dtype not in dtypes:
            raise ModelLoadError(
                f"{self.path}: {name} is stored as {self.dtype}, but must be one of "
                f"{', '.join(dtypes)}."
            )

    def read(self) -> NDArray[Any]:
        dtype: np.dtype[Any] = np.dtype(DTYPES[self.dtype])
        data = map_bytes(self.path, self.offset_bytes, math.prod(self.shape) * dtype.itemsize)
        return data.view(dtype).reshape(self.shape)


class Checkpoint:
    block_types: tuple[str, ...] = ()
    """The quantized types that its tensors are stored in."""
    has_modules = False
    """Whether sentence-transformers saved it, which makes a decoder an embedder."""

    def __init__(
        self, folder: Path, list_file: Callable[[Path], dict[str, StoredTensor]] | None = None
    ) -> None:
        """`list_file` stands in for weights that are not downloaded yet."""
        self.path = folder
        refuse_adapter(folder)
        self.has_modules = (folder / MODULES_FILE).exists()
        self.config = Config.read(folder / "config.json")
        refuse_quantized(self.config)
        self.paths = weight_files(folder)
        self._tensors = {
            name: tensor
            for path in self.paths
            for name, tensor in (list_file or list_tensors)(path).items()
        }
        self._used_names: set[str] = set()
        self.stamps = [] if list_file else [FileStamp.of(path) for path in self.paths]
        """The stamps of `paths`, from before any weight is read."""

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def has_vision_weights(self) -> bool:
        return "vision_config" in self.config and any(map(VISION_TENSOR.fullmatch, self._tensors))

    def weight(self, name: str, *shape: int) -> Weight:
        return Weight(name, shape, self._use(name, shape, DTYPES).read)

    def stored_bytes(self, name: str, *shape: int) -> Callable[[], NDArray[np.uint8]]:
        """What reads a tensor of quantized codes."""
        tensor = self._use(name, shape, ["U8"])
        return lambda: map_bytes(tensor.path, tensor.offset_bytes, math.prod(shape)).reshape(shape)

    def _use(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelLoadError(f"The weights in {self.path} lack the tensor {name}.")
        tensor.require(name, shape, dtypes, "config.json implies {}.")
        self._used_names.add(name)
        return tensor

    def unused_tensors(self) -> list[str]:
        """The names that `weight` has not been asked for."""
        return [name for name in self._tensors if name not in self._used_names]

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer.from_folder(self.path)

    def read_generation_config(self) -> Config:
        """generation_config.json, or config.json where that is missing or names no end token."""
        path, fallback = self.path / "generation_config.json", self.config.text_half()
        config = Config.read(path) if path.exists() else fallback
        if "eos_token_id" in config:
            return config
        return Config(
            config.path, config.fields | {"eos_token_id": fallback.fields.get("eos_token_id")}
        )


def list_tensors(path: Path) -> dict[str, StoredTensor]:
    if not path.is_file():
        pickles = next(path.parent.glob("pytorch_model*.bin"), None)
        hint = f" {pickles.name} is a pickle, which Ropeway never loads." if pickles else ""
        raise ModelLoadError(f"The weights file {path} is missing.{hint}")
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # Opening it checks the header.
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelLoadError(f"The weights file {path} is damaged or incomplete: {error}") from None
    return tensors_of_header(path, header, data_start)


def tensors_of_header(
    path: Path, header: dict[str, Any], data_start: int
) -> dict[str, StoredTensor]:
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path, data_start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
        )
        for name, entry in header.items()
    }
