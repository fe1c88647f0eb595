"""From a configuration and a version's folder to a running model."""

import asyncio
from collections.abc import Callable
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
from ropeway.tensor_models.runtimes.instance import MakeInstance
from ropeway.tensor_models.runtimes.onnx_runner import OnnxRunner
from ropeway.tensor_models.runtimes.python.environment import Environments
from ropeway.tensor_models.runtimes.python.instance import PythonInstance, answer_question
from ropeway.tensor_models.runtimes.python.metric_store import CustomMetrics
from ropeway.tensor_models.runtimes.python.process import ModelProcess
from ropeway.tensor_models.runtimes.thread_instance import ThreadInstance
from ropeway.tensor_models.scheduling.model import ScheduledModel
from ropeway.tensor_models.scheduling.scheduler import Scheduler
from ropeway.tensor_models.scheduling.sequence_scheduler import SequenceScheduler
from ropeway.tensor_models.scheduling.stateless_scheduler import StatelessScheduler

_Parts = tuple[Scheduler, list[MakeInstance]]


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
            scheduler, makers = await self._load_python(config, folder, version, file)
        else:
            scheduler, makers = await self._load_onnx(config, folder, file)
        model = ScheduledModel(config, version, scheduler, makers, store)
        await model.start(folder)
        return model

    async def _load_onnx(self, config: Message, folder: Path, file: Path) -> _Parts:
        session = await asyncio.to_thread(onnx_session.open_session, file, config)
        onnx_session.complete_config(config, session)
        _settle(config)
        if config.sequence_batching.iterative_sequence:
            raise ConfigError("sequence_batching.iterative_sequence", "needs a Python model")
        scheduler = self._scheduler(config, folder)
        onnx_session.check_against_graph(config, session)
        runner = OnnxRunner(config, session)
        return scheduler, [partial(ThreadInstance, runner, None) for _ in _instances(config)]

    async def _load_python(self, config: Message, folder: Path, version: int, file: Path) -> _Parts:
        command = await self.environments.command_for(config, folder)
        on_question = partial(answer_question, self.find_model, self.metrics)
        spawn = partial(ModelProcess.start, command, file, on_question)
        first = await spawn()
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
        return scheduler, [
            partial(PythonInstance, spawn, None if index else first, args | own)
            for index, own in enumerate(_instances(config))
        ]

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
