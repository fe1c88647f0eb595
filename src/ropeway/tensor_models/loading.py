"""From a configuration and a version's folder to a running model."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import orjson
from google.protobuf import json_format

from ropeway.tensor_models.config.checks import check_config
from ropeway.tensor_models.config.messages import ConfigError, Message, ModelInstanceGroup, as_json
from ropeway.tensor_models.config.reading import fill_defaults
from ropeway.tensor_models.ensembles.model import Ensemble
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.persistence.store import SequenceStore
from ropeway.tensor_models.runtimes import onnx_session
from ropeway.tensor_models.runtimes.instance import Instance
from ropeway.tensor_models.runtimes.onnx_runner import OnnxRunner
from ropeway.tensor_models.runtimes.python.environment import Environments
from ropeway.tensor_models.runtimes.python.instance import PythonInstance
from ropeway.tensor_models.runtimes.python.metric_store import CustomMetrics
from ropeway.tensor_models.runtimes.python.process import ModelProcess
from ropeway.tensor_models.runtimes.thread_instance import ThreadInstance
from ropeway.tensor_models.runtimes.warm_up import warm_up
from ropeway.tensor_models.scheduling.model import ScheduledModel
from ropeway.tensor_models.scheduling.scheduler import Scheduler
from ropeway.tensor_models.scheduling.sequence_scheduler import SequenceScheduler
from ropeway.tensor_models.scheduling.stateless_scheduler import StatelessScheduler

_Parts = tuple[Scheduler, Sequence[Instance]]


@dataclass(frozen=True, slots=True)
class Loader:
    """Makes models. `find_model` is how an ensemble or a Python model reaches the others."""

    find_model: Callable[[str, str], Model]
    max_backlog: int
    aging_s: float
    metrics: CustomMetrics
    environments: Environments = field(default_factory=Environments)

    async def load(
        self, config: Message, folder: Path, version: int, store: SequenceStore | None
    ) -> Model:
        """Completes `config` in place, and keeps it. A lone ONNX file is its own `folder`."""
        if config.platform == "ensemble":
            _settle(config)
            return Ensemble(config, version, self.find_model)
        file = folder if folder.is_file() else folder / str(version) / config.default_model_filename
        if not file.exists():
            raise ConfigError("default_model_filename", f"{file} does not exist")
        if config.backend == "python":
            scheduler, instances = await self._load_python(config, folder, version, file)
        else:
            scheduler, instances = await self._load_onnx(config, folder, file)
        await _prepare(instances, (warm_up(config, folder, instance) for instance in instances))
        return ScheduledModel(config, version, scheduler, instances, store)

    async def _load_onnx(self, config: Message, folder: Path, file: Path) -> _Parts:
        session = await asyncio.to_thread(onnx_session.open_session, file, config)
        onnx_session.complete_config(config, session)
        _settle(config)
        if config.sequence_batching.iterative_sequence:
            raise ConfigError("sequence_batching.iterative_sequence", "needs a Python model")
        scheduler = self._scheduler(config, folder)
        onnx_session.check_against_graph(config, session)
        runner = OnnxRunner(config, session)
        return scheduler, [ThreadInstance(runner) for _ in _instances(config)]

    async def _load_python(self, config: Message, folder: Path, version: int, file: Path) -> _Parts:
        command = await self.environments.command_for(config, folder)
        make = partial(PythonInstance, command, file, self.find_model, self.metrics)
        instances = [make()]
        first = await instances[0].spawn()
        try:
            await _complete_from_python(config, first)
            _settle(config)
            scheduler = self._scheduler(config, folder)
        except BaseException:
            first.kill()
            raise
        args = {
            "model_config": orjson.dumps(as_json(config)).decode(),
            "model_name": config.name,
            "model_repository": str(folder),
            "model_version": str(version),
        }
        first_args, *other_args = (args | own for own in _instances(config))
        instances += [make() for _ in other_args]
        others = map(PythonInstance.start, instances[1:], other_args)
        await _prepare(instances, [instances[0].start(first_args, first), *others])
        return scheduler, instances

    def _scheduler(self, config: Message, folder: Path) -> Scheduler:
        instance_count = len(_instances(config))
        if not config.HasField("sequence_batching"):
            return StatelessScheduler(config, instance_count)
        return SequenceScheduler(
            config,
            instance_count,
            max_backlog=self.max_backlog,
            aging_s=self.aging_s,
            initial_state_dir=folder / "initial_state",
        )


async def _prepare(instances: Sequence[Instance], steps: Iterable[Awaitable[None]]) -> None:
    """Run a step of each instance. If any fails, close them all."""
    for outcome in await asyncio.gather(*steps, return_exceptions=True):
        if isinstance(outcome, BaseException):
            await asyncio.gather(*(instance.close() for instance in instances))
            raise outcome


def _settle(config: Message) -> None:
    fill_defaults(config)
    check_config(config)


def _instances(config: Message) -> list[dict[str, str]]:
    return [
        {
            "model_instance_name": f"{group.name}_{index}",
            "model_instance_kind": ModelInstanceGroup.Kind.Name(group.kind).removeprefix("KIND_"),
            "model_instance_device_id": str(device),
        }
        for group in config.instance_group
        for index in range(group.count)
        for device in group.gpus or [0]
    ]


async def _complete_from_python(config: Message, process: ModelProcess) -> None:
    completed = await process.run_step("complete_config", as_json(config))
    if completed is not None:
        config.Clear()
        try:
            json_format.ParseDict(completed, config)
        except json_format.ParseError as error:
            raise ConfigError("auto_complete_config", str(error)) from error
