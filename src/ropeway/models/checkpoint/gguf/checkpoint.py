"""A GGUF file as a `Checkpoint`, so that one file for each family serves both."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.cpu.blocks import block_weight
from ropeway.compute.program import Weight
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import DTYPES, Checkpoint, FileStamp
from ropeway.models.checkpoint.gguf import container, translation
from ropeway.text.gguf_tokenizer import end_token_ids, read_gguf_tokenizer
from ropeway.text.tokenizer import Tokenizer


class GgufCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in container.split_names(path.name)]
        self.path = self.paths[0]
        self._metadata, tensors = container.read_files(self.paths)
        self.stamps = [FileStamp.of(path) for path in self.paths]
        self.config = Config(self.path, translation.model_fields(self._metadata, tensors))
        for tensor in tensors.values():
            tensor.check_bounds()
        if divisors := tensors.pop(translation.ROPE_DIVISORS, None):
            values = self._as_weight(divisors, (self.config.size("head_dim") // 2,)).read()
            translation.divide_frequencies(self.config, values.tolist())
        self._originals = {translation.original_name(t): t for t in tensors.values()}
        self._used_names = set()
        self.block_types = tuple(sorted({t.type.name for t in tensors.values()} - DTYPES.keys()))

    def __contains__(self, name: str) -> bool:
        return name in self._originals

    def weight(self, name: str, *shape: int) -> Weight:
        if name not in self._originals:
            raise ModelLoadError(f"{self.path} lacks the tensor that stands for {name}.")
        self._used_names.add(name)
        return self._as_weight(self._originals[name], shape)

    def unused_tensors(self) -> list[str]:
        return [t.name for name, t in self._originals.items() if name not in self._used_names]

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer(*read_gguf_tokenizer(self.path, self._metadata.fields))

    def read_generation_config(self) -> Config:
        ends = {"eos_token_id": end_token_ids(self._metadata.fields)}
        return Config(self.path, translation.sampling_fields(self._metadata) | ends)

    def _as_weight(self, tensor: container.Tensor, shape: tuple[int, ...]) -> Weight:
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{tensor.path}: {tensor.name} has the shape {list(tensor.shape)}, but the "
                f"metadata implies {list(shape)}."
            )
        read_rows = partial(self._read_rows, tensor)
        if dtype := DTYPES.get(tensor.type.name):
            return Weight(tensor.name, shape, lambda: read_rows().view(dtype).reshape(shape))
        return block_weight(f"{tensor.path}: {tensor.name}", shape, tensor.type.name, read_rows)

    def _read_rows(self, tensor: container.Tensor) -> NDArray[Any]:
        """Rows in transformers' order. Llama's converter interleaves those that rotate together."""
        rows = tensor.read_rows()
        is_rotated = ".attn_q." in tensor.name or ".attn_k." in tensor.name
        if not is_rotated or self.config.fields["model_type"] != "llama":
            return rows
        pairs = rows.reshape(-1, self.config.size("head_dim") // 2, 2, rows.shape[1])
        return np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(rows.shape)
