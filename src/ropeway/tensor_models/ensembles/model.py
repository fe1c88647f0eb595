"""An ensemble as a model: its steps, and the order of its sequences' requests."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from ropeway.core.errors import EngineClosedError
from ropeway.core.sequence import SequenceId, SequenceQueues
from ropeway.tensor_models.config.ensemble_steps import Step, check_steps, ordered_steps
from ropeway.tensor_models.config.messages import Message
from ropeway.tensor_models.ensembles.run import EnsembleRun
from ropeway.tensor_models.errors import UnknownModelError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.request import Request, Response


class Ensemble(Model):
    """A model made of steps. A sequence's requests go one at a time, so no step reorders them."""

    def __init__(
        self, config: Message, version: int, find_model: Callable[[str, str], Model]
    ) -> None:
        self._steps = ordered_steps(config)
        self._find_model = find_model
        models = self._step_models()
        check_steps(config, {step: model.config for step, model in models.items()})
        if any(model.decoupled for model in models.values()):
            config.model_transaction_policy.decoupled = True
        super().__init__(config, version)
        self.stateful = any(model.stateful for model in models.values())
        self._queues = SequenceQueues[EnsembleRun]()
        self._runs: dict[Request, EnsembleRun] = {}
        self._holds = defaultdict[SequenceId, list[list[Model]]](list)
        self._loop = asyncio.get_running_loop()

    @property
    def is_ready(self) -> bool:
        with suppress(UnknownModelError):
            return not self.closed and all(m.is_ready for m in self._step_models().values())
        return False

    @property
    def outlasts_restart(self) -> bool:
        return all(model.outlasts_restart for model in self._loaded_models() if model.stateful)

    def hold_sequence(self, sequence_id: SequenceId) -> None:
        models = self._loaded_models()
        self._holds[sequence_id].append(models)
        for model in models:
            model.hold_sequence(sequence_id)

    def release_sequence(self, sequence_id: SequenceId) -> None:
        for model in self._holds[sequence_id].pop():
            model.release_sequence(sequence_id)
        if not self._holds[sequence_id]:
            del self._holds[sequence_id]

    async def close(self) -> None:
        self.closed = True
        error = EngineClosedError(f"model '{self.name}' was unloaded before the request ended")
        for request, run in list(self._runs.items()):
            self._respond(request, Response(error=error), monotonic())
            run.cancel()

    def _step_models(self) -> dict[Step, Model]:
        # Found anew for each request, since a step's model can be reloaded.
        return {step: self._find_model(step.model_name, step.version) for step in self._steps}

    def _loaded_models(self) -> list[Model]:
        models = []
        for step in self._steps:
            with suppress(UnknownModelError):
                models.append(self._find_model(step.model_name, step.version))
        return models

    def _accept(self, request: Request, now: float) -> None:
        run = self._runs[request] = EnsembleRun(
            self, request, self._step_models(), self._on_response
        )
        sequence_id = request.sequence_id
        if not (self.stateful and sequence_id) or self._queues.push(sequence_id, run):
            self._loop.call_soon(run.begin)
        elif self._queues[sequence_id][0].backlogged:
            self._loop.call_soon(request.on_backlog)

    def _cancel(self, request: Request) -> None:
        self._runs[request].cancel()

    def _abandon(self, sequence_id: SequenceId) -> None:
        for model in self._loaded_models():
            model.abandon_sequence(sequence_id)

    def _on_response(self, request: Request, response: Response) -> None:
        now = monotonic()
        if not response.final:
            self._respond(request, response, now)
            return
        run = self._runs.pop(request)
        if response.error is None and request.phases:
            self.statistics.executions[request.rows].add(*request.phases)
        if following := self._queues.advance(request.sequence_id, run):
            if request.cancelled and response.error and not request.end:
                following.request.cancelled = True  # What waits behind it goes with it.
            self._loop.call_soon(following.begin)
        self._respond(request, response, now)
