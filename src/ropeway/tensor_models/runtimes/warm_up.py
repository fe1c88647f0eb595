"""`model_warmup`: sample batches that each instance runs before its model is ready."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.tensor_models.config.checks import check_type_and_dims
from ropeway.tensor_models.config.messages import ConfigError, Message, datatype_of
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.runtimes.instance import Answers, Execution
from ropeway.tensor_models.signature import Signature
from ropeway.tensor_models.tensors import NUMPY_DTYPES, Tensor, Tensors, filled, from_array, zeros


def sample_runs(config: Message, folder: Path) -> Iterator["SampleRun"]:
    for sample in config.model_warmup:
        if not sample.batch_size:
            continue
        field = f"model_warmup '{sample.name}'"
        if sample.batch_size > max(1, config.max_batch_size):
            raise ConfigError(field, f"'batch_size' exceeds max_batch_size {config.max_batch_size}")
        inputs = _model_inputs(field, config, sample, folder / "warmup")
        names = tuple(tensor.name for tensor in config.output)
        for _ in range(sample.count or 1):
            # As they are `finished`, what a model sends for them later is dropped.
            batch = [
                Request({}, names, model_inputs=inputs, finished=True)
                for _ in range(sample.batch_size)
            ]
            yield SampleRun(field, batch)


class SampleRun:
    """One sample's batch, and its listener. `outcome` is done once it is answered or fails."""

    def __init__(self, field: str, batch: list[Request]) -> None:
        self.batch = batch
        self.outcome = asyncio.Future[None]()
        self._field = field
        self._open = set(batch)
        self._is_executed = False

    def on_answers(self, answers: Answers) -> None:
        self._open -= {request for request, response in answers if response.final}
        error = next((response.error for _, response in answers if response.error), None)
        if error or (self._is_executed and not self._open):
            self.end(error)

    def on_executed(self, execution: Execution) -> None:
        self._is_executed = True
        self._open -= execution.rescheduled
        self.on_answers(execution.answers)

    def end(self, error: RopewayError | None) -> None:
        if self.outcome.done():
            return
        if error:
            cause = f"failed to run warmup sample: {error}"
            self.outcome.set_exception(ConfigError(self._field, cause))
        else:
            self.outcome.set_result(None)


def _model_inputs(field: str, config: Message, sample: Message, folder: Path) -> Tensors:
    """Those that the configuration does not list as inputs are controls and states."""
    inputs = {
        name: _tensor(f"{field}: input '{name}'", spec, bool(config.max_batch_size), folder)
        for name, spec in sample.inputs.items()
    }
    signature = Signature(config)
    request = Request({name: inputs[name] for name in inputs if name in signature.inputs})
    try:
        signature.admit(request)
    except InvalidRequestError as error:
        raise ConfigError(field, str(error)) from error
    return inputs | request.inputs


def _tensor(field: str, spec: Message, batched: bool, folder: Path) -> Tensor:
    check_type_and_dims(field, spec)
    if -1 in spec.dims:
        raise ConfigError(field, "'dims' must be fixed sizes")
    datatype, shape = datatype_of(spec), (1, *spec.dims) if batched else tuple(spec.dims)
    source = spec.WhichOneof("input_data_type")
    if source is None:
        raise ConfigError(field, "must specify 'zero_data', 'random_data' or 'input_data_file'")
    if source == "input_data_file":
        try:
            return filled(datatype, shape, (folder / spec.input_data_file).read_bytes())
        except (OSError, ValueError) as error:
            raise ConfigError(field, f"{spec.input_data_file}: {error}") from error
    if source == "zero_data" or datatype == "BYTES":
        return zeros(datatype, shape)
    # Small values, since random bytes would be NaNs, or indices past the end of every table.
    return from_array(np.random.default_rng(0).uniform(0, 2, shape).astype(NUMPY_DTYPES[datatype]))
