"""The GGUF container: typed metadata, a list of tensors, and then their bytes."""

import math
import mmap
import re
import struct
from dataclasses import dataclass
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
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
}
_OTHER_TYPE_NAMES = {
    9: "Q8_1",
    10: "Q2_K",
    11: "Q3_K",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    20: "IQ4_NL",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
}
_NUMBER_CODES = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_SPLIT_NAME = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    """Outermost first, as in numpy. The file lists them the other way."""
    type_number: int
    offset_bytes: int

    @property
    def type(self) -> TensorType:
        if self.type_number not in _TYPES:
            found = _OTHER_TYPE_NAMES.get(self.type_number, f"type {self.type_number}")
            raise ModelLoadError(
                f"{self.path}: {self.name} is stored as {found}, but must be one of "
                f"{', '.join(known.name for known in _TYPES.values())}. Files named Q4_K_M, "
                "Q5_K_M, Q6_K or Q8_0 use only those."
            )
        return _TYPES[self.type_number]

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) // self.type.block_values * self.type.block_bytes

    def check_bounds(self) -> None:
        if not self.shape or 0 in self.shape or self.shape[-1] % self.type.block_values:
            raise _damaged(self.path, f"{self.name} cannot have the shape {list(self.shape)}")
        end, size = self.offset_bytes + self.byte_count, self.path.stat().st_size
        if end > size:
            raise _damaged(self.path, f"{self.name} ends at byte {end}, but the file has {size}")

    def read_rows(self) -> NDArray[np.uint8]:
        """The bytes of each entry of the first dimension."""
        return map_bytes(self.path, self.offset_bytes, self.byte_count).reshape(self.shape[0], -1)


def split_names(name: str) -> list[str]:
    """The names of all the files of the model that this one is part of."""
    if not (match := _SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, max(int(count), 1) + 1)]


def read_files(paths: list[Path]) -> tuple[Config, dict[str, Tensor]]:
    """The metadata, which the first file holds, and the tensors of them all."""
    parts = [_read_file(path) for path in paths]
    metadata = parts[0][0]
    if metadata.size("split.count", 0, minimum=0) > len(paths):
        raise ModelLoadError(
            f"{paths[0]} is one of {metadata.size('split.count')} parts, which must have names "
            "that end like -00001-of-00002.gguf."
        )
    return metadata, {tensor.name: tensor for _, tensors in parts for tensor in tensors}


def _damaged(path: Path, cause: str) -> ModelLoadError:
    return ModelLoadError(f"The GGUF file {path} is damaged or incomplete: {cause}.")


def _read_file(path: Path) -> tuple[Config, list[Tensor]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelLoadError(
                    f"{path} is not a GGUF file. Give the folder that holds config.json, or a "
                    "GGUF file."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _HeaderReader(path, data).read()
    except OSError as error:
        raise ModelLoadError(f"Could not read {path}: {error.strerror}.") from None
    except (struct.error, OverflowError):
        raise _damaged(path, "its header runs past its end") from None
    except UnicodeDecodeError:
        raise _damaged(path, "its header has text that is not UTF-8") from None


class _HeaderReader:
    """Parses a header. For 32,000 tokens it takes 0.08 s, and the `gguf` package's 4.1 s."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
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
            Tensor(self._path, name, shape, type_number, data_start + offset)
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
