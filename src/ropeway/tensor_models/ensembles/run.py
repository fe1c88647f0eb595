"""One request's way through an ensemble: each step starts once its inputs exist."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from math import prod
from time import monotonic

from ropeway.core.errors import (
    AdmissionTimeoutError,
    BackpressureError,
    ExecutionError,
    InvalidRequestError,
    RopewayError,
)
from ropeway.core.sequence import UnknownSequenceError
from ropeway.tensor_models.config.ensemble_steps import Step
from ropeway.tensor_models.errors import cancelled_error, reworded
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.signature import TensorSpec
from ropeway.tensor_models.tensors import Tensor, Tensors, matches

# After one of these, a step no longer has the sequence.
_SEQUENCE_LOST = (UnknownSequenceError, AdmissionTimeoutError, BackpressureError)


class EnsembleRun:
    """One request in an ensemble.

    A decoupled step answers many times. Its nth answer belongs to round n, and a later step
    runs once for each round that has all of its inputs, one round after another.
    """

    def __init__(
        self,
        ensemble: Model,
        request: Request,
        models: dict[Step, Model],
        respond: Callable[[Request, Response], None],
    ) -> None:
        self.request = request
        self.backlogged = False
        self._ensemble = ensemble
        self._models = models
        self._respond = respond
        self._rounds = defaultdict[int, Tensors](dict, {0: dict(request.inputs)})
        self._omitted = ensemble.signature.inputs.keys() - request.inputs.keys()
        self._launched = Counter[Step]()
        self._answered = Counter[Step]()
        self._rounds_sent = 0
        self._children: dict[Step, Request] = {}
        self._held: list[Model] = []
        self._error: RopewayError | None = None

    def begin(self) -> None:
        self.request.started_s = monotonic()
        if not self.request.start:
            for model in self._models.values():
                self._hold(model)
        self._proceed()

    def cancel(self) -> None:
        self.request.cancelled = True
        for step, child in self._children.items():
            self._models[step].cancel(child)

    def _hold(self, model: Model) -> None:
        """A sequence is not idle in one step while it waits or runs in another."""
        if model.stateful and self.request.sequence_id:
            model.hold_sequence(self.request.sequence_id)
            self._held.append(model)

    def _proceed(self) -> None:
        if self.request.cancelled and len(self._answered) < len(self._models):
            self._error = self._error or cancelled_error()
        may_take_slot = True
        for step, model in self._models.items():
            is_free = step not in self._children and (may_take_slot or not model.stateful)
            inputs = self._inputs_for(step, model) if is_free and self._error is None else None
            if inputs is not None:
                self._launch(step, model, inputs)
            # Slots are taken in one order, or two sequences could each hold what the other needs.
            if self.request.start and model.stateful and not self._answered[step]:
                may_take_slot = False
        if self._ensemble.decoupled:
            self._stream_outputs()
        if not self._children:
            self._end()

    def _inputs_for(self, step: Step, model: Model) -> Tensors | None:
        number = self._launched[step]
        available = self._rounds.get(number, {})
        sources = {name: t for name, t in step.inputs.items() if t not in self._omitted}
        if any(tensor not in available for tensor in sources.values()) or (number and not sources):
            return None
        specs = model.signature.inputs
        return {name: _adapted(available[t], specs.get(name)) for name, t in sources.items()}

    def _launch(self, step: Step, model: Model, inputs: Tensors) -> None:
        parent = self.request
        child = Request(
            inputs,
            tuple(step.outputs),
            parent.id,
            parent.sequence_id,
            parent.start,
            parent.end,
            parent.priority,
            parent.timeout_us,
            parent.parameters,
            respond=partial(self._on_response, step),
            on_backlog=self._on_backlog,
            caller=parent.caller,
            # Checked at the ensemble's input, or made by a step.
            string_counts={name: prod(t[1]) for name, t in inputs.items() if t[0] == "BYTES"},
        )
        try:
            model.submit(child)
        except RopewayError as error:
            self._error = self._blaming(step, error, self._sources(step, error))
            return
        self._children[step] = child
        if parent.start and not self._launched[step]:
            self._hold(model)
        self._launched[step] += 1

    def _on_backlog(self) -> None:
        self.backlogged = True
        self.request.on_backlog()

    def _on_response(self, step: Step, response: Response) -> None:
        if response.final and (phases := self._children.pop(step).phases):
            sums = self.request.phases or (0.0, 0.0, 0.0)
            self.request.phases = sums[0] + phases[0], sums[1] + phases[1], sums[2] + phases[2]
        if response.error:
            self._error = self._error or self._blaming(step, response.error)
        elif response.outputs is not None:
            tensors = self._rounds[self._answered[step]]
            self._answered[step] += 1
            tensors.update({step.outputs[name]: t for name, t in response.outputs.items()})
        self._proceed()

    def _blaming(self, step: Step, error: RopewayError, detail: str = "") -> RopewayError:
        where = f"in step '{step.model_name}'{detail}"
        return reworded(error, f"in ensemble '{self._ensemble.name}', {error} ({where})")

    def _sources(self, step: Step, error: RopewayError) -> str:
        """Which steps made the inputs that `step` has refused, since the client did not."""
        if not isinstance(error, InvalidRequestError) or error.field != "inputs":
            return ""
        return "".join(
            f"; its input '{name}' is output '{output}' of step '{source.model_name}'"
            for name, tensor in step.inputs.items()
            for source in self._models
            for output, made in source.outputs.items()
            if made == tensor and f"'{name}'" in str(error)
        )

    def _deadlock(self) -> RopewayError:
        omitted = [
            f"step '{step.model_name}' did not return '{name}'"
            for step in self._models
            for name, tensor in step.outputs.items()
            if self._launched[step] and tensor not in self._rounds[0]
        ]
        missing = [name for name in self.request.output_names if name not in self._rounds[0]]
        return ExecutionError(
            f"in ensemble '{self._ensemble.name}', unexpected deadlock, at least one output is not "
            "set while no more ensemble steps can be made: "
            + "; ".join([f"no step produced {', '.join(missing)}", *omitted])
        )

    def _outputs_of(self, number: int) -> Tensors | None:
        tensors = self._rounds.get(number, {})
        names = self.request.output_names
        if number not in self._rounds or any(name not in tensors for name in names):
            return None
        return {name: self._as_output(name, tensors[name]) for name in names}

    def _as_output(self, name: str, tensor: Tensor) -> Tensor:
        """Clients count on a loose shape staying as it is, unless only one of the two batches."""
        own = self._ensemble.signature
        for step, model in self._models.items():
            differs = bool(model.signature.max_batch_size) != bool(own.max_batch_size)
            if differs and name in step.outputs.values():
                return _adapted(tensor, own.outputs[name])
        return tensor

    def _stream_outputs(self) -> None:
        while self._error is None and (outputs := self._outputs_of(self._rounds_sent)) is not None:
            self._rounds_sent += 1
            self._respond(self.request, Response(outputs, final=False))

    def _end(self) -> None:
        request, outputs = self.request, None
        if self._error is None and not self._ensemble.decoupled:
            outputs = self._outputs_of(0)
            if outputs is None:
                self._error = self._deadlock()
        if request.sequence_id and self._leaves_sequence_broken():
            self._ensemble.abandon_sequence(request.sequence_id)
        for model in self._held:
            model.release_sequence(request.sequence_id)
        self._respond(request, Response(outputs, self._error))

    def _leaves_sequence_broken(self) -> bool:
        """Whether some step has lost the sequence, or has missed its START or its END."""
        missed = any(m.stateful and not self._launched[s] for s, m in self._models.items())
        return (
            isinstance(self._error, _SEQUENCE_LOST)
            or (self.request.cancelled and self._error is not None)
            or (missed and (self.request.start or self.request.end))
        )


def _adapted(tensor: Tensor, spec: TensorSpec | None) -> Tensor:
    """Add or drop a batch axis of one row, between a model that batches and one that does not."""
    datatype, shape, data = tensor
    if spec is None or matches(shape, spec.client_shape):
        return tensor
    if matches((1, *shape), spec.client_shape):
        return datatype, (1, *shape), data
    if shape[:1] == (1,) and matches(shape[1:], spec.client_shape):
        return datatype, shape[1:], data
    return tensor
