"""The classification extension: an output's highest values, as `value:index[:label]` strings."""

from collections.abc import Sequence
from math import prod
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from ropeway.core.errors import ExecutionError, InvalidRequestError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.tensors import NUMPY_DTYPES, Tensor, join_strings

# Of one output, over all its rows. They are worked out on the event loop.
MAX_CLASSES = 1 << 20
MAX_RESULTS = 1 << 14


class Labels:
    """The lines of each output's `label_filename`, read once for each time that a model loads."""

    def __init__(self, repository: Repository, roots: Sequence[Path]) -> None:
        self._repository = repository
        self._roots = roots
        self._read = WeakKeyDictionary[Model, dict[str, list[bytes]]]()

    def of(self, model: Model, output_name: str) -> list[bytes]:
        known = self._read.setdefault(model, {})
        for output in model.config.output:
            if output.name == output_name and output.label_filename:
                if output_name not in known:
                    known[output_name] = self._lines(model.name, output.label_filename)
                return known[output_name]
        # An ensemble's output has the labels of the step's output that it comes from.
        for step in model.config.ensemble_scheduling.step:
            for inner_name, outer_name in step.output_map.items():
                if outer_name == output_name:
                    version = str(step.model_version) if step.model_version > 0 else ""
                    return self.of(self._repository.find(step.model_name, version), inner_name)
        return []

    def _lines(self, model_name: str, file_name: str) -> list[bytes]:
        # A client can send a config with a load request, so the name must lead nowhere else.
        if not (Path(file_name).is_absolute() or ".." in Path(file_name).parts):
            for root in self._roots:
                try:
                    return (root / model_name / file_name).read_bytes().splitlines()
                except (OSError, ValueError):
                    continue
        raise ExecutionError(
            f"label_filename '{file_name}' is not a readable file in the folder of '{model_name}'"
        )


def classified(tensor: Tensor, count: int, labels: list[bytes], is_batched: bool) -> Tensor:
    """The `count` highest of each row, or of the whole tensor. Equal values keep their order."""
    datatype, shape, data = tensor
    batch = shape[:1] if is_batched else ()
    class_count = prod(shape[len(batch) :])
    count = min(count, class_count)
    if prod(shape) > MAX_CLASSES or prod(batch) * count > MAX_RESULTS:
        raise InvalidRequestError(
            f"classification gives at most {MAX_RESULTS} of at most {MAX_CLASSES} values"
        )
    rows = np.frombuffer(data, NUMPY_DTYPES[datatype]).reshape(prod(batch), class_count)
    is_integer = rows.dtype.kind in "iu"
    if not is_integer:
        rows = rows.astype(np.float64)
    results = []
    for row in rows:
        # `~` reverses the order of integers with no overflow. NaN sorts last.
        for index in np.argsort(~row if is_integer else -row, kind="stable")[:count].tolist():
            text = (b"%d:%d" if is_integer else b"%f:%d") % (row[index], index)
            label = labels[index] if index < len(labels) else b""
            results.append(b"%b:%b" % (text, label) if label else text)
    return "BYTES", (*batch, count), join_strings(results)
