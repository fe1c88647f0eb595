"""The GGUF container: typed metadata, a list of tensors, and then their bytes."""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import map_bytes


class TensorType(NamedTuple):
    name: str
    block_values: int
    block_bytes: int


_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    8: TensorType("Q8_0", 32, 34),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    39: TensorType("MXFP4", 32, 17),
}
# These have no kernels. Only a file that holds one waits for the `gguf` package to be imported.
EXPANDED_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
    *("TQ1_0", "TQ2_0"),
)
_NUMBER_CODES = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_SPLIT_NAME = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


class File:
    """A file on this machine. One that is yet to be downloaded offers the same."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def size_bytes(self) -> int:
        return self.path.stat().st_size

    def beginnings(self) -> Iterator[bytes | mmap.mmap]:
        """Ever longer parts of its start, for a reader that cannot tell how much it will need."""
        with self.path.open("rb") as file:
            if self.size_bytes:
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    yield data
            else:
                yield b""

    def read(self, offset_bytes: int, byte_count: int) -> NDArray[np.uint8]:
        return map_bytes(self.path, offset_bytes, byte_count)


@dataclass(frozen=True)
class Tensor:
    file: File
    name: str
    shape: tuple[int, ...]
    """Outermost first, as in numpy. The file lists them the other way."""
    type_number: int
    offset_bytes: int

    @property
    def type(self) -> TensorType:
        if self.type_number in _TYPES:
            return _TYPES[self.type_number]
        import gguf

        kinds = {kind.value: kind for kind in gguf.GGMLQuantizationType}
        kind = kinds.get(self.type_number)
        if kind is None or kind.name not in EXPANDED_TYPES:
            names = [*(known.name for known in _TYPES.values()), *EXPANDED_TYPES]
            raise ModelLoadError(
                f"{self.file.path}: {self.name} is stored as "
                f"{kind.name if kind else f'type {self.type_number}'}, but must be one of "
                f"{', '.join(names)}."
            )
        return TensorType(kind.name, *gguf.GGML_QUANT_SIZES[kind])

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) // self.type.block_values * self.type.block_bytes

    def check_bounds(self) -> None:
        path = self.file.path
        if not self.shape or 0 in self.shape or self.shape[-1] % self.type.block_values:
            raise _damaged(path, f"{self.name} cannot have the shape {list(self.shape)}")
        end, size = self.offset_bytes + self.byte_count, self.file.size_bytes
        if end > size:
            raise _damaged(path, f"{self.name} ends at byte {end}, but the file has {size}")

    def part(self, index: int, count: int) -> "Tensor":
        """One of `count` equal runs of its first dimension."""
        if len(self.shape) < 2 or self.shape[0] % count or index >= count:
            raise _damaged(self.file.path, f"{self.name} cannot have the shape {list(self.shape)}")
        size, *rest = self.shape
        return replace(
            self,
            name=f"{self.name}[{index}]",
            shape=tuple(rest) if size == count else (size // count, *rest),
            offset_bytes=self.offset_bytes + self.byte_count // count * index,
        )

    def read_rows(self) -> NDArray[np.uint8]:
        """The bytes of each run of the last dimension."""
        data = self.file.read(self.offset_bytes, self.byte_count)
        return data.reshape(math.prod(self.shape[:-1]), -1)


def split_names(name: str) -> list[str]:
    """The names of all the files of the model that this one is part of."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, max(int(count), 1) + 1)]


def read_files(files: list[File]) -> tuple[Config, dict[str, Tensor]]:
    """The metadata, which the first file holds, and the tensors of them all."""
    parts = [_read_file(file) for file in files]
    metadata = parts[0][0]
    if metadata.size("split.count", 0, minimum=0) > len(files):
        raise ModelLoadError(
            f"{files[0].path} is one of {metadata.size('split.count')} parts, which must have "
            "names that end like -00001-of-00002.gguf."
        )
    return metadata, {tensor.name: tensor for _, tensors in parts for tensor in tensors}


def _damaged(path: Path, cause: str) -> ModelLoadError:
    return ModelLoadError(f"The GGUF file {path} is damaged or incomplete: {cause}.")


def _read_file(file: File) -> tuple[Config, list[Tensor]]:
    try:
        for data in file.beginnings():
            if data[:4] != b"GGUF":
                raise ModelLoadError(
                    f"{file.path} is not a GGUF file. Give the folder that holds config.json, or "
                    "a GGUF file."
                )
            with suppress(struct.error, OverflowError):
                return _HeaderReader(file, data).read()
    except OSError as error:
        raise ModelLoadError(f"Could not read {file.path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise _damaged(file.path, "its header has text that is not UTF-8") from None
    raise _damaged(file.path, "its header runs past its end")


class _HeaderReader:
    """Parses a header. For 32,000 tokens it takes 0.08 s, and the `gguf` package's 4.1 s."""

    def __init__(self, file: File, data: bytes | mmap.mmap) -> None:
        self._file = file
        self._path = file.path
        self._data = data
        self._position = len(b"GGUF")

    def read(self) -> tuple[Config, list[Tensor]]:
        version, tensor_count, field_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise ModelLoadError(
                f"{self._path} is of GGUF version {version}, but must be of version 2 or 3, and "
                "little-endian."
            )
        fields = {self._string(): self._value(*self._unpack("I")) for _ in range(field_count)}
        metadata = Config(self._path, fields)
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        data_start = self._position + -self._position % metadata.size("general.alignment", 32)
        return metadata, [
            Tensor(self._file, name, shape, type_number, data_start + offset)
            for name, shape, type_number, offset in entries
        ]

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name = self._string()
        [rank] = self._unpack("I")
        if not 1 <= rank <= 4:
            raise _damaged(self._path, f"a tensor has {rank} dimensions")
        *sizes, type_number, offset = self._unpack(f"{rank}QIQ")
        return name, tuple(reversed(sizes)), type_number, offset

    def _value(self, kind: int) -> Any:
        if kind == _ARRAY:
            return self._values(*self._unpack("IQ"))
        return self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBER_CODES:
            raise _damaged(self._path, f"its header has a value of the unknown type {kind}")
        return list(self._unpack(f"{count}{_NUMBER_CODES[kind]}"))

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        data, end, size, strings = self._data, self._position, len(self._data), []
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = end + 8
            end = start + read_length(data, end)[0]
            if end > size:
                raise OverflowError
            strings.append(data[start:end].decode())
        self._position = end
        return strings

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._position)
        self._position += struct.calcsize(f"<{codes}")
        return values
