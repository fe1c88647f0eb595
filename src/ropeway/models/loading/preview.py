"""Refuses a model on the Hub from the headers of its files, before its weights are downloaded."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.device import DEVICE
from ropeway.compute.cpu.machine import choose_instruction_set
from ropeway.compute.cpu.weights import matrix_shapes
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import (
    DTYPES,
    Checkpoint,
    StoredTensor,
    tensors_of_header,
    weight_files,
)
from ropeway.models.checkpoint.gguf import container
from ropeway.models.checkpoint.refusals import refuse_quantizing_again
from ropeway.models.families.registry import record_program
from ropeway.models.loading.devices import choose_device
from ropeway.models.loading.generation_config import read_generation_defaults
from ropeway.models.loading.options import QUANTIZATIONS, LoadOptions
from ropeway.models.loading.sizing import Footprint, gigabytes, require_room

_log = logging.getLogger(__name__)

# A large vocabulary makes a header of about 15 MB.
_FIRST_READ_BYTES, _MOST_HEADER_BYTES = 1 << 20, 256 << 20


class _NoRangesError(Exception):
    """The server sends only whole files."""


class _HubFile(container.File):
    """A file that is read over HTTP, a range at a time."""

    def __init__(self, hub_id: str, revision: str | None, name: str) -> None:
        from huggingface_hub import errors, hf_hub_download, hf_hub_url

        super().__init__(Path(hub_id, name))
        try:
            self.plan = hf_hub_download(hub_id, name, revision=revision, dry_run=True)
        except errors.RemoteEntryNotFoundError:
            raise ModelLoadError(f"{hub_id} lacks the weights file {name}.") from None
        self.size_bytes = self.plan.file_size or 0
        self._url = hf_hub_url(hub_id, name, revision=revision)

    def beginnings(self) -> Iterator[bytes]:
        data, end = b"", min(self.size_bytes, _MOST_HEADER_BYTES)
        while len(data) < end:
            wanted_bytes = min(max(len(data), _FIRST_READ_BYTES), end - len(data))
            data += self.read(len(data), wanted_bytes).tobytes()
            yield data

    def read(self, offset_bytes: int, byte_count: int) -> NDArray[np.uint8]:
        from huggingface_hub import constants, hf_raise_for_status
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            http_stream_backoff,
        )

        span = f"bytes={offset_bytes}-{offset_bytes + byte_count - 1}"
        headers = build_hf_headers() | {"Range": span, "Accept-Encoding": "identity"}
        timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with http_stream_backoff("GET", self._url, headers=headers, timeout=timeout_s) as response:
            hf_raise_for_status(response)
            if response.status_code != 206 or len(data := response.read()) != byte_count:
                raise _NoRangesError
        return np.frombuffer(data, np.uint8)


class _UnreadTensor(StoredTensor):
    def read(self) -> NDArray[Any]:
        """Zeros, so that two tables which might be tied count as one."""
        return np.zeros(self.shape, DTYPES[self.dtype])


@dataclass(frozen=True)
class Preview:
    """What a download is wanted for. Each method raises what loading it would, or else returns."""

    quantize: str | None
    options: LoadOptions | None
    """With none, and no `quantize`, any format that fits will do."""

    def check_gguf(self, hub_id: str, revision: str | None, names: Sequence[str]) -> None:
        from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint

        files = [_HubFile(hub_id, revision, name) for name in names]
        by_path: dict[Path, container.File] = {file.path: file for file in files}
        self._check(files, lambda: GgufCheckpoint(files[0].path, by_path.__getitem__))

    def check_snapshot(self, hub_id: str, folder: Path) -> None:
        """`folder` has all but the weights."""
        files = {
            path: _HubFile(hub_id, folder.name, str(path.relative_to(folder)))
            for path in weight_files(folder)
        }
        self._check([*files.values()], lambda: Checkpoint(folder, lambda p: _tensors(files[p])))

    def _check(self, files: list[_HubFile], open_checkpoint: Callable[[], Checkpoint]) -> None:
        wanted = [file for file in files if file.plan.will_download]
        if not wanted or any(file.plan.file_size is None for file in files):
            return
        try:
            self._require_loadable(open_checkpoint())
        except _NoRangesError:
            _log.info("The Hub sends no parts of files, so the model is checked once it is here")
        _require_disk(Path(wanted[0].plan.local_path), sum(file.size_bytes for file in wanted))

    def _require_loadable(self, checkpoint: Checkpoint) -> None:
        refuse_quantizing_again(checkpoint.path, checkpoint.block_types, self.quantize)
        program = record_program(checkpoint)
        eos_token_id = checkpoint.read_tokenizer().eos_token_id
        read_generation_defaults(checkpoint, eos_token_id, program.vocab_size)
        if self.options and self.options.device == "cuda":
            choose_device(checkpoint, program, self.options)
            return
        cpu = _native.Cpu(choose_instruction_set(), 1)

        def weight_bytes(name: str) -> int:
            shapes = matrix_shapes(program, _native.Format[name]).values()
            return sum(shape.byte_count(cpu) for shape in shapes)

        flags = {"bfloat16": "--dtype bfloat16"}
        if not checkpoint.block_types:
            flags |= {name: f"--quantize {name}" for name in QUANTIZATIONS}
        asked = self.quantize or (self.options.dtype if self.options else [*flags][-1])
        least = Footprint(weight_bytes(asked), 0, 1, program.max_positions)
        sizes = ((flag, weight_bytes(name)) for name, flag in flags.items())
        with DEVICE.memory.reserving():
            capacity_bytes = DEVICE.memory.capacity_bytes
        require_room(least, capacity_bytes, (s for s in sizes if s[1] < least.weight_bytes))


def _tensors(file: _HubFile) -> dict[str, StoredTensor]:
    """Those of a safetensors file, which starts with its header's length."""
    header_bytes = int.from_bytes(file.read(0, 8), "little") if file.size_bytes > 8 else 0
    try:
        if not 0 < header_bytes <= min(file.size_bytes - 8, _MOST_HEADER_BYTES):
            raise ValueError("its header runs past its end")
        header = json.loads(file.read(8, header_bytes).tobytes())
        tensors = tensors_of_header(file.path, header, 8 + header_bytes)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelLoadError(f"The weights file {file.path} is damaged: {error}") from None
    return {name: _UnreadTensor(**vars(tensor)) for name, tensor in tensors.items()}


def _require_disk(destination: Path, byte_count: int) -> None:
    folder = next(parent for parent in destination.parents if parent.exists())
    if (free_bytes := shutil.disk_usage(folder).free) < byte_count:
        raise ModelLoadError(
            f"The download needs {gigabytes(byte_count)}, but only {gigabytes(free_bytes)} is free "
            f"in {folder}. Make room, or set HF_HUB_CACHE to a folder on another disk."
        )
