"""The layers of a vision transformer, which families with images share."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ropeway.compute.program import Attention, Given, Matrix, Norm, Program, Value, Weight
from ropeway.compute.tower import Tower
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.layers import ACTIVATIONS

_MAX_ROWS = 1 << 24


class VisionEncoder:
    """Records a tower's two programs. Each name is looked for under all of `prefixes`."""

    def __init__(
        self, checkpoint: Checkpoint, config: Config, head_count: int, prefixes: tuple[str, ...]
    ) -> None:
        self.config, self.head_count = config, head_count
        self.width = config.size("hidden_size")
        self.patch_pixels = config.size("patch_size")
        if self.width % head_count:
            raise config.refusal("hidden_size", "must be a multiple of the number of heads")
        self.encoder, self.projector = Program(_MAX_ROWS), Program(_MAX_ROWS)
        self._checkpoint, self._prefixes = checkpoint, prefixes

    def weight(self, name: str, *shape: int) -> Weight:
        names = [prefix + name for prefix in self._prefixes]
        found = next((each for each in names if each in self._checkpoint), names[0])
        return self._checkpoint.weight(found, *shape)

    def norm(self, module: str) -> Norm:
        gain, bias = (self.weight(f"{module}.{part}", self.width) for part in ("weight", "bias"))
        return Norm(gain, self.config.number("layer_norm_eps", 1e-6), bias, subtract_mean=True)

    def matrix(self, input_width: int, output_width: int, *modules: str) -> Matrix:
        return Matrix(
            tuple(self.weight(f"{name}.weight", output_width, input_width) for name in modules),
            tuple(self.weight(f"{name}.bias", output_width) for name in modules),
        )

    def embed(self, module: str, *frames: int) -> None:
        """A kernel that spans `frames` of video sees a still image in each, so they are added."""
        size = self.patch_pixels

        def for_pixels(kernel: NDArray[Any]) -> NDArray[Any]:
            if frames:
                kernel = np.cumsum(kernel.astype(np.float32), axis=2)[:, :, -1]
            return np.moveaxis(kernel, 1, -1)

        kernel = self.weight(f"{module}.weight", self.width, 3, *frames, size, size)
        kernel = kernel.derived("flat", (self.width, 3 * size * size), for_pixels)
        bias = self.weight(f"{module}.bias", self.width)
        matrix = Matrix((replace(kernel, needs_float32=bool(frames)),), (bias,), quantizable=False)
        patches = self.encoder.record(Given(Value(matrix.input_width)))
        self.hidden = self.encoder.record(Given(Value(self.width)))
        self.encoder.linear(patches, matrix, add_to=self.hidden)

    def attention(self, norm: str, qkv: Matrix, output: str, angles: Value | None = None) -> None:
        heads = self.encoder.linear(self.hidden, qkv, norm=self.norm(norm))
        count, head_dim = self.head_count, self.width // self.head_count
        attention = Attention(
            Value(self.width),
            heads,
            angles,
            count,
            count,
            head_dim,
            1 / math.sqrt(head_dim),
            window=None,
            query_norm=None,
            key_norm=None,
            is_causal=False,
        )
        matrix = self.matrix(self.width, self.width, output)
        self.encoder.linear(self.encoder.record(attention), matrix, add_to=self.hidden)

    def mlp(self, norm: str, expansion: str, contraction: str) -> None:
        size = self.config.size("intermediate_size")
        expanded = self.encoder.linear(
            self.hidden,
            self.matrix(self.width, size, expansion),
            norm=self.norm(norm),
            activation=self.config.choice("hidden_act", ACTIVATIONS, "gelu_pytorch_tanh"),
        )
        self.encoder.linear(
            expanded, self.matrix(size, self.width, contraction), add_to=self.hidden
        )

    def siglip(self) -> Weight:
        """Records the whole of SigLIP's encoder, and returns its table of positions."""
        self.embed("embeddings.patch_embedding")
        for index in range(self.config.size("num_hidden_layers")):
            layer = f"encoder.layers.{index}"
            qkv = self.matrix(
                self.width, self.width, *(f"{layer}.self_attn.{x}_proj" for x in "qkv")
            )
            self.attention(f"{layer}.layer_norm1", qkv, f"{layer}.self_attn.out_proj")
            self.mlp(f"{layer}.layer_norm2", f"{layer}.mlp.fc1", f"{layer}.mlp.fc2")
        self.encoder.normalize(self.hidden, self.norm("post_layernorm"))
        side = self.config.size("image_size") // self.patch_pixels
        return self.weight("embeddings.position_embedding.weight", side * side, self.width)

    def finish(self, position_table: Weight, merged_patches: int, *, averages: bool) -> Tower:
        return Tower(
            encoder=self.encoder,
            projector=self.projector,
            position_table=position_table,
            patch_pixels=self.patch_pixels,
            merged_patches=merged_patches,
            averages=averages,
        )


def siglip_config(checkpoint: Checkpoint, **defaults: int) -> Config:
    """`defaults` are the family's, where they are not SigLIP's."""
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "image_size": 224, "patch_size": 16}
    counts = {"num_hidden_layers": 12, "num_attention_heads": 12}
    return checkpoint.config.section("vision_config").with_defaults(sizes | counts | defaults)
