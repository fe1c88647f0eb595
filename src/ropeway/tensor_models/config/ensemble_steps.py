"""Checking an ensemble's steps, and putting them in the order in which data flows."""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from ropeway.tensor_models.config.messages import ConfigError, Message, datatype_of

_FIELD = "ensemble_scheduling.step"


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    model_name: str
    version: str
    """Empty for the latest."""
    inputs: dict[str, str]
    outputs: dict[str, str]
    """Both map the step's own names to the ensemble's tensors."""


def ordered_steps(config: Message) -> list[Step]:
    steps = [
        Step(
            step.model_name,
            str(step.model_version) if step.model_version > 0 else "",
            dict(step.input_map),
            dict(step.output_map),
        )
        for step in config.ensemble_scheduling.step
    ]
    if not steps:
        raise ConfigError(_FIELD, "an ensemble needs at least one")
    producers: dict[str, Step | None] = {tensor.name: None for tensor in config.input}
    for step in steps:
        for tensor in step.outputs.values():
            if producers.setdefault(tensor, step) is not step:
                raise ConfigError(_FIELD, f"ensemble tensor '{tensor}' has more than one source")
    consumed = [tensor for step in steps for tensor in step.inputs.values()]
    for tensor in (*consumed, *(output.name for output in config.output)):
        if tensor not in producers:
            raise ConfigError(_FIELD, f"no input or step supplies ensemble tensor '{tensor}'")
    graph = {
        step: [source for tensor in step.inputs.values() if (source := producers[tensor])]
        for step in steps
    }
    try:
        return list(TopologicalSorter(graph).static_order())
    except CycleError as error:
        cycle = " -> ".join(step.model_name for step in error.args[1])
        raise ConfigError(_FIELD, f"the steps form a cycle: {cycle}") from None


def check_steps(config: Message, step_configs: dict[Step, Message]) -> None:
    """Hold each step, in order, against its model's configuration."""
    datatypes = {tensor.name: datatype_of(tensor) for tensor in (*config.input, *config.output)}
    for step, model in step_configs.items():
        field = f"{_FIELD} '{step.model_name}'"
        if 0 < model.max_batch_size < config.max_batch_size:
            raise ConfigError(field, "its max_batch_size is smaller than the ensemble's")
        for tensor in model.input:
            if not tensor.optional and tensor.name not in step.inputs:
                raise ConfigError(field, f"input_map lacks the model's input '{tensor.name}'")
        for kind, names in (("input", step.inputs), ("output", step.outputs)):
            declared = {tensor.name: datatype_of(tensor) for tensor in getattr(model, kind)}
            for name, tensor in names.items():
                if name not in declared:
                    raise ConfigError(field, f"{kind}_map names '{name}', which the model lacks")
                if datatypes.setdefault(tensor, declared[name]) != declared[name]:
                    raise ConfigError(
                        field,
                        f"{kind} '{name}' is {declared[name]}, but ensemble tensor '{tensor}' "
                        f"is {datatypes[tensor]}",
                    )
