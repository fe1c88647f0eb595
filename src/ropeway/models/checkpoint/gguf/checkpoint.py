"""A GGUF file as a `Checkpoint`, so that one file for each family serves both."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ropeway.compute.program import Weight
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import DTYPES, Checkpoint, FileStamp
from ropeway.models.checkpoint.gguf import container
from ropeway.models.checkpoint.gguf.architectures.registry import ARCHITECTURES
from ropeway.models.checkpoint.gguf.settings import Settings, sampling_fields
from ropeway.models.checkpoint.gguf.weights import as_weight
from ropeway.text.gguf_tokenizer import end_token_ids, read_gguf_tokenizer
from ropeway.text.tokenizer import Tokenizer

# Floats that are so small a share of a file are held in float32. Unlike bfloat16, that rounds
# none of them, and gives the same bits on every instruction set.
_FEW_FLOATS_SHARE = 0.1
_POOLINGS = (1, 2, 3, 4)  # The mean, the first token, the last, and a rank.


class GgufCheckpoint(Checkpoint):
    def __init__(
        self, path: Path, open_file: Callable[[Path], container.File] = container.File
    ) -> None:
        self.paths = [path.with_name(name) for name in container.split_names(path.name)]
        self.path = self.paths[0]
        self._metadata, tensors = container.read_files([*map(open_file, self.paths)])
        self.stamps = [FileStamp.of(path) for path in self.paths if path.exists()]
        _refuse_embedder(self._metadata)
        architecture = self._metadata.choice("general.architecture", ARCHITECTURES)
        self._metadata.refuse_unless_neutral({"prism.hadamard.version": None})
        for tensor in tensors.values():
            tensor.check_bounds()
        self._architecture = architecture(Settings(self._metadata), tensors)
        self.config = Config(self.path, self._architecture.fields())
        self.block_types = tuple(sorted({t.type.name for t in tensors.values()} - DTYPES.keys()))
        # Those of 32 bits take no more room so.
        half_bytes = sum(t.byte_count for t in tensors.values() if t.type.name in ("F16", "BF16"))
        all_bytes = sum(tensor.byte_count for tensor in tensors.values())
        self._keeps_floats = bool(self.block_types) and half_bytes < _FEW_FLOATS_SHARE * all_bytes

    def __contains__(self, name: str) -> bool:
        return self._architecture.has(name)

    def weight(self, name: str, *shape: int) -> Weight:
        tensor = self._architecture.take(name)
        weight = self._architecture.restore(name, as_weight(tensor))
        if weight.shape != shape:
            # The converter adds and drops dimensions of one.
            if [size for size in weight.shape if size > 1] != [size for size in shape if size > 1]:
                raise ModelLoadError(
                    f"{tensor.file.path}: {tensor.name} has the shape {list(tensor.shape)}, but "
                    f"the metadata implies {list(shape)}."
                )
            weight = weight.derived("reshaped", shape, lambda values: values)
        return replace(weight, needs_float32=self._keeps_floats and not weight.blocks)

    def unused_tensors(self) -> list[str]:
        return self._architecture.untaken()

    def read_tokenizer(self) -> Tokenizer:
        return Tokenizer(*read_gguf_tokenizer(self.path, self._metadata.fields))

    def read_generation_config(self) -> Config:
        ends = {"eos_token_id": end_token_ids(self._metadata.fields)}
        return Config(self.path, sampling_fields(self._metadata) | ends)


def _refuse_embedder(metadata: Config) -> None:
    """The converter drops an embedder's prompts, casing and limit, and some rerankers' heads."""
    architecture = str(metadata.fields.get("general.architecture"))
    if "bert" in architecture or metadata.fields.get(f"{architecture}.pooling_type") in _POOLINGS:
        raise ModelLoadError(
            f"{metadata.path} is an embedder or a reranker, which Ropeway does not run from GGUF "
            "files. Give the original checkpoint, with --quantize int8 to make it smaller."
        )
