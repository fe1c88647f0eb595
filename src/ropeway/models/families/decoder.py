"""The layers of a pre-norm decoder, under the names that transformers gives most of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from ropeway.compute.program import Activation, Matrix, Norm, Program, QueryGrowth, Value, Weight
from ropeway.models.checkpoint import mxfp4
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.layers import ACTIVATIONS, embedding_and_head, scaled
from ropeway.models.families.rope import declared_rope, read_rope

# The last three are the text halves of checkpoints that also have a vision model.
_PREFIXES = ("model.", "", "model.language_model.", "language_model.model.", "model.text_model.")
_IS_WINDOWED = {"full_attention": False, "sliding_attention": True}


class Decoder:
    """Records layers into `program`. Each reads `hidden` through a norm, and adds to it.

    `defaults` are the family's values for fields that config.json leaves out. A `layer` is the
    start of its tensors' names, as `layers` lists them.
    """

    def __init__(self, checkpoint: Checkpoint, defaults: dict[str, Any]) -> None:
        self.config = config = checkpoint.config.text_half().with_defaults(defaults)
        self.width = config.size("hidden_size")
        self.head_count = config.size("num_attention_heads")
        self.kv_head_count = config.size("num_key_value_heads", self.head_count)
        self.head_dim = config.size("head_dim", self.width // self.head_count)
        if self.head_count % self.kv_head_count:
            raise config.refusal("num_key_value_heads", "must divide num_attention_heads")
        self.layers = [f"layers.{index}" for index in range(config.size("num_hidden_layers"))]
        self.program = Program(config.size("max_position_embeddings"))
        # A family that differs changes these before it records a layer.
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation: Activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        self.attention_scale: float = self.head_dim**-0.5
        self.gains_are_less_one = False
        self.query_growth: QueryGrowth | None = None

        self._checkpoint = checkpoint
        found = (
            p
            for p in _PREFIXES
            for name in ("norm", "embedding_norm")
            if f"{p}{name}.weight" in checkpoint
        )
        self._prefix = next(found, _PREFIXES[0])

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint

    def weight(self, name: str, *shape: int) -> Weight:
        return self._checkpoint.weight(self._prefix + name, *shape)

    def mxfp4_weights(self, name: str, count: int, row_count: int, width: int) -> list[Weight]:
        return mxfp4.read_stack(self._checkpoint, self._prefix + name, count, row_count, width)

    def norm(self, module: str, width: int | None = None) -> Norm:
        gain = self.weight(f"{module}.weight", width or self.width)
        if self.gains_are_less_one:
            gain = gain.derived("+1", gain.shape, lambda stored: stored.astype(np.float32) + 1)
        return Norm(gain, self.epsilon)

    def matrix(
        self,
        parent: str,
        input_width: int,
        *,
        bias: bool = False,
        gated: bool = False,
        **output_widths: int,
    ) -> Matrix:
        """The linear modules of `parent` that the keywords name, stacked in their order."""
        sizes = [(f"{parent}.{module}", size) for module, size in output_widths.items()]
        return Matrix(
            tuple(
                self.weight(f"{name}.weight", size, input_width).of_module(name)
                for name, size in sizes
            ),
            tuple(self.weight(f"{name}.bias", size) for name, size in sizes if bias),
            gated,
        )

    def embed(self, scale: float = 1.0) -> None:
        embedding, self._head = embedding_and_head(
            self._checkpoint,
            f"{self._prefix}embed_tokens.weight",
            (self.config.size("vocab_size"), self.width),
            self.config.flag("tie_word_embeddings", False),
        )
        self.hidden = self.program.embed(embedding, scale=scale)

    def angles(self, config: Config | None = None, *, partial: bool = False) -> Value:
        """Rotary angles. Only a family that says `partial` can have a `partial_rotary_factor`."""
        config, name = config or self.config, "partial_rotary_factor"
        share = declared_rope(config).number(name, config.number(name, 1))
        if declared_rope(config).fields.get("rope_type") == "proportional":
            share = 1  # It turns the whole head, but some of it by nothing.
        if not partial:
            Config(config.path, {name: share}).refuse_unless_neutral({name: 1})
        rotated_dim = int(self.head_dim * share)
        if share == 1 and self.head_dim % 2:
            raise self.config.refusal(
                "head_dim", f"heads are rotated in pairs of dimensions, and have {self.head_dim}"
            )
        if rotated_dim % 2 or not 0 < rotated_dim <= self.head_dim:
            rule = f"a head of {self.head_dim} cannot rotate {rotated_dim} dimensions"
            raise Config(config.path, {name: share}).refusal(name, rule)
        positions = self.config.size("max_position_embeddings")
        rope = read_rope(config, rotated_dim, positions)
        self.program.max_positions = max(self.program.max_positions, rope.reach_positions)
        self.query_growth = rope.query_growth
        if rope.short_context_tokens:
            self.program.short_context_tokens = rope.short_context_tokens
        return self.program.angles(rope.frequencies, rope.scale, rope.long_frequencies)

    def window(self) -> int | None:
        return self.config.size("sliding_window") if "sliding_window" in self.config else None

    def layer_windows(self, windowed_by_default: list[bool]) -> list[int | None]:
        """Each layer's window, by `layer_types` where the config has them."""
        default = [
            "sliding_attention" if each else "full_attention" for each in windowed_by_default
        ]
        windowed = self.config.choices("layer_types", _IS_WINDOWED, default)
        return [self.config.size("sliding_window") if each else None for each in windowed]

    def read(self, matrix: Matrix, norm: Norm, activation: Activation = "none") -> Value:
        return self.program.linear(self.hidden, matrix, norm=norm, activation=activation)

    def write(
        self, value: Value, module: str, *, bias: bool = False, norm: Norm | None = None
    ) -> None:
        """Project `value` by a linear module, put that through `norm`, and add it to `hidden`."""
        parent, name = module.rsplit(".", 1)
        matrix = self.matrix(parent, value.width, bias=bias, gated=False, **{name: self.width})
        if norm:
            self.program.normalize(self.program.linear(value, matrix), norm, add_to=self.hidden)
        else:
            self.program.linear(value, matrix, add_to=self.hidden)

    def qkv(self, layer: str, *, bias: bool = False, query_width: int | None = None) -> Matrix:
        kv_width = self.kv_head_count * self.head_dim
        query_width = query_width or self.head_count * self.head_dim
        return self.matrix(
            f"{layer}.self_attn",
            self.width,
            bias=bias,
            q_proj=query_width,
            k_proj=kv_width,
            v_proj=kv_width,
        )

    def head_norms(self, layer: str, suffix: str = "norm") -> tuple[Norm, Norm]:
        query, key = (self.norm(f"{layer}.self_attn.{x}_{suffix}", self.head_dim) for x in "qk")
        return query, key

    def attend(
        self,
        qkv: Matrix,
        norm: Norm,
        angles: Value | None,
        window: int | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
        *,
        value_norm: Norm | None = None,
        sinks: Weight | None = None,
    ) -> Value:
        return self.program.attention(
            self.read(qkv, norm),
            head_count=self.head_count,
            kv_head_count=self.kv_head_count,
            scale=self.attention_scale,
            angles=angles,
            window=window,
            head_norms=head_norms,
            value_norm=value_norm,
            sinks=sinks,
            query_growth=self.query_growth,
        )

    def attention(
        self,
        layer: str,
        angles: Value | None,
        window: int | None = None,
        *,
        bias: bool = False,
        norms_heads: bool = False,
    ) -> None:
        """The whole of Llama's attention block."""
        norm = self.norm(f"{layer}.input_layernorm")
        head_norms = self.head_norms(layer) if norms_heads else None
        attended = self.attend(self.qkv(layer, bias=bias), norm, angles, window, head_norms)
        self.write(attended, f"{layer}.self_attn.o_proj", bias=bias)

    def mlp(
        self,
        layer: str,
        *,
        bias: bool = False,
        norm: str = "post_attention_layernorm",
        output_norm: Norm | None = None,
    ) -> None:
        """The whole of Llama's gated MLP block."""
        size = self.config.size("intermediate_size")
        matrix = self.matrix(
            f"{layer}.mlp", self.width, bias=bias, gated=True, gate_proj=size, up_proj=size
        )
        expanded = self.read(matrix, self.norm(f"{layer}.{norm}"), self.activation)
        self.write(expanded, f"{layer}.mlp.down_proj", bias=bias, norm=output_norm)

    def finish(self, norm: str = "norm", logit_scale: float = 1.0) -> Program:
        last = self.norm(norm)
        if logit_scale != 1 and not self._checkpoint.has_modules:  # An embedder keeps this norm.
            last = replace(last, gain=scaled(last.gain, logit_scale))
        self.read(Matrix((self._head.of_module("lm_head"),)), last)
        return self.program
