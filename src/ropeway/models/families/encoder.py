"""The layers of a post-norm encoder, under the names that transformers gives BERT's."""

from typing import Any

from ropeway.compute.program import Attention, Matrix, Norm, Program, Value, Weight
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.sentence_transformers import is_classifier
from ropeway.models.families.layers import ACTIVATIONS
from ropeway.models.families.pooling import score

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
}
_NEUTRAL_FIELDS = {
    "position_embedding_type": "absolute",
    **dict.fromkeys(("is_decoder", "add_cross_attention"), False),
}


class Encoder:
    """Records layers into `program`. Each adds to `hidden`, and then normalizes it.

    A checkpoint that has a head keeps the encoder's tensors under `prefix`.
    """

    def __init__(self, checkpoint: Checkpoint, prefix: str, defaults: dict[str, Any]) -> None:
        self.config = config = checkpoint.config.with_defaults(_DEFAULTS | defaults)
        config.refuse_unless_neutral(_NEUTRAL_FIELDS)
        self.width = config.size("hidden_size")
        self.head_count = config.size("num_attention_heads")
        if self.width % self.head_count:
            raise config.refusal("num_attention_heads", "must divide hidden_size")
        self.prefix = prefix if f"{prefix}embeddings.word_embeddings.weight" in checkpoint else ""
        indices = range(config.size("num_hidden_layers"))
        self.layers = [f"{self.prefix}encoder.layer.{index}" for index in indices]
        self._checkpoint = checkpoint

    def embed(self, first_position: int = 0, *, has_types: bool = True) -> None:
        """`first_position` is the row of the positions' table that a text's first token takes."""

        def table(name: str, row_count: int) -> Weight:
            name = f"{self.prefix}embeddings.{name}_embeddings.weight"
            return self._checkpoint.weight(name, row_count, self.width)

        end = self.config.size("max_position_embeddings", minimum=first_position + 1)
        self.program = Program(end - first_position)
        embedded = self.program.embed(
            table("word", self.config.size("vocab_size")),
            table("position", end).rows(first_position, end),
            types=table("token_type", self.config.size("type_vocab_size")) if has_types else None,
        )
        self.hidden = self.program.normalize(embedded, self._norm(f"{self.prefix}embeddings"))

    def attention(
        self, inputs: list[str], output: str, norm_parent: str, biases: Weight | None = None
    ) -> None:
        """`inputs` are the modules of the query, the key and the value."""
        head_dim = self.width // self.head_count
        attended = self.program.record(
            Attention(
                Value(self.width),
                self.program.linear(self.hidden, self._matrix(inputs, self.width, self.width)),
                angles=None,
                head_count=self.head_count,
                kv_head_count=self.head_count,
                head_dim=head_dim,
                scale=head_dim**-0.5,
                window=None,
                query_norm=None,
                key_norm=None,
                is_causal=False,
                distance_biases=biases,
            )
        )
        self._write(attended, output, norm_parent)

    def mlp(self, layer: str) -> None:
        size = self.config.size("intermediate_size")
        expanded = self.program.linear(
            self.hidden,
            self._matrix([f"{layer}.intermediate.dense"], self.width, size),
            activation=self.config.choice("hidden_act", ACTIVATIONS, "gelu"),
        )
        self._write(expanded, f"{layer}.output.dense", f"{layer}.output")

    def bert_layers(self) -> None:
        for layer in self.layers:
            inputs = [f"{layer}.attention.self.{name}" for name in ("query", "key", "value")]
            self.attention(inputs, f"{layer}.attention.output.dense", f"{layer}.attention.output")
            self.mlp(layer)

    def finish(
        self, dense: str = "classifier.dense", classifier: str = "classifier.out_proj"
    ) -> Program:
        """A cross-encoder ends in these two modules. An embedder's pooling is not its family's."""
        if is_classifier(self.config):
            score(self._checkpoint, self.program, dense, classifier)
        return self.program

    def _write(self, value: Value, module: str, norm_parent: str) -> None:
        matrix = self._matrix([module], value.width, self.width)
        self.program.linear(value, matrix, add_to=self.hidden)
        self.hidden = self.program.normalize(self.hidden, self._norm(norm_parent))

    def _matrix(self, modules: list[str], input_width: int, output_width: int) -> Matrix:
        weight = self._checkpoint.weight
        return Matrix(
            tuple(weight(f"{module}.weight", output_width, input_width) for module in modules),
            tuple(weight(f"{module}.bias", output_width) for module in modules),
        )

    def _norm(self, parent: str) -> Norm:
        module = f"{parent}.LayerNorm"
        names = ("gamma", "beta") if f"{module}.gamma" in self._checkpoint else ("weight", "bias")
        gain, bias = (self._checkpoint.weight(f"{module}.{name}", self.width) for name in names)
        return Norm(gain, self.config.number("layer_norm_eps", 1e-12), bias, subtract_mean=True)
