"""The ends of programs that give a vector for each text: an embedder's, and a cross-encoder's."""

from dataclasses import replace

from ropeway.compute.program import (
    Activation,
    Linear,
    Matrix,
    Pooling,
    Program,
    Recurrent,
    Value,
)
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.checkpoint.sentence_transformers import (
    MODULES_FILE,
    SETTINGS_FILE,
    module_folders,
    read_modules,
    read_settings,
)

# The last token is pooled as the first of one: no other is a target.
_POOLINGS: dict[str, Pooling] = {"mean": "mean", "max": "max", "cls": "first", "lasttoken": "first"}
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}


def embed(checkpoint: Checkpoint, program: Program) -> None:
    """Ends a program in the checkpoint's pooling and dense layers. A decoder loses its head."""
    if any(isinstance(op, Recurrent) for op in program.ops):
        raise ModelLoadError(
            f"{checkpoint.path} is an embedder with recurrent layers, which is not supported."
        )
    if isinstance(head := program.ops[-1], Linear) and head.norm:
        program.ops.pop()
        program.normalize(head.input, head.norm)
    modules = read_modules(checkpoint.path)
    vector = program.pool(program.ops[-1].output, _POOLINGS[modules.pooling])
    for folder in modules.dense_folders:
        dense = Checkpoint(folder)
        config = dense.config
        matrix = _matrix(dense, "linear", vector, config.size("out_features"))
        activation = _activation(config, "activation_function", "tanh")
        vector = program.linear(vector, matrix, activation=activation)


def score(checkpoint: Checkpoint, program: Program, dense: str, classifier: str) -> None:
    """Ends a program in a cross-encoder's two linear modules, which read the first token."""
    config = checkpoint.config
    label_count = len(config.section("id2label").fields) or config.size("num_labels", 2)
    if label_count != 1:
        raise ModelLoadError(
            f"{checkpoint.path} is a classifier with {label_count} labels, but Ropeway runs only "
            "cross-encoders that give one score."
        )
    if len(module_folders(checkpoint.path)) > 1:
        raise ModelLoadError(
            f"{checkpoint.path / MODULES_FILE} lists modules after a classifier, which is not "
            "supported."
        )
    # sentence-transformers has kept the activation in each of these places, the newest last.
    activation = _activation(config, "sbert_ce_default_activation_function", "sigmoid")
    for settings in config.section("sentence_transformers"), _settings(checkpoint):
        activation = _activation(settings, "activation_fn", activation)
    first = program.pool(program.ops[-1].output, "first")
    pooled = program.linear(
        first, _matrix(checkpoint, dense, first, first.width), activation="tanh"
    )
    program.linear(pooled, _matrix(checkpoint, classifier, pooled, 1), activation=activation)


def _settings(checkpoint: Checkpoint) -> Config:
    return read_settings(checkpoint.path / SETTINGS_FILE)


def _matrix(checkpoint: Checkpoint, module: str, value: Value, output_width: int) -> Matrix:
    """It runs once for a text, so it costs little in float32."""
    weight = checkpoint.weight(f"{module}.weight", output_width, value.width)
    has_bias = checkpoint.config.flag("bias", True)
    biases = (checkpoint.weight(f"{module}.bias", output_width),) if has_bias else ()
    return Matrix((replace(weight, needs_float32=True),), biases, quantizable=False)


def _activation(config: Config, field: str, default: Activation) -> Activation:
    """From the dotted name of a PyTorch class."""
    if field not in config:
        return default
    name = str(config.fields[field])
    name = name.rpartition(".")[2] if name.startswith("torch.nn.") else name
    return Config(config.path, {field: name}).choice(field, _ACTIVATIONS)
