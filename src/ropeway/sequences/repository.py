"""Folders of models, and which of them are loaded."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from ropeway.core.errors import EngineClosedError, ModelLoadError
from ropeway.sequences.config.checks import warnings_about
from ropeway.sequences.config.messages import ConfigError, Message
from ropeway.sequences.config.reading import CONFIG_FILE, read_config, versions_to_serve
from ropeway.sequences.errors import ModelControlError, UnknownModelError
from ropeway.sequences.loading import Loader
from ropeway.sequences.model import Model
from ropeway.sequences.request import Request

logger = logging.getLogger(__name__)

# At shutdown, a sequence that has been silent for this long is not waited for.
_QUIET_S = 1.0
_DRAIN_CHECK_S = 0.02


@dataclass(frozen=True, slots=True)
class RepositorySettings:
    folders: Sequence[Path]
    explicit_control: bool = False
    """Whether clients may load and unload. If so, only `startup_models` load at the start."""
    startup_models: Sequence[str] = ()
    exit_on_error: bool = True
    exit_timeout_s: float = 30.0
    max_backlog: int = 1024
    aging_s: float = 30.0
    callers: Sequence[str] = ()
    """One name for each API key."""


class Repository:
    def __init__(self, settings: RepositorySettings) -> None:
        self._settings = settings
        self._loader = Loader(self.find, settings.max_backlog, settings.aging_s)
        self._loaded: dict[str, dict[str, Model]] = {}
        """By name, then by version. The latest is also under ""."""
        self._why_unavailable: dict[str, str] = {}
        self._control = asyncio.Lock()
        self._stopping = False
        self.has_several_callers = len(settings.callers) > 1

    async def start(self) -> None:
        names = list(self._folders())
        if self._settings.explicit_control and "*" not in self._settings.startup_models:
            names = list(self._settings.startup_models)
        elif not names:
            logger.warning("The model repository holds no model")
        loads: dict[str, asyncio.Task[None]] = {}
        outcomes = await asyncio.gather(
            *(self._load_once(name, loads) for name in names), return_exceptions=True
        )
        errors = [outcome for outcome in outcomes if outcome is not None]
        if errors and self._settings.exit_on_error:
            await self.close()
            raise ModelLoadError("\n".join(dict.fromkeys(map(str, errors)))) from errors[0]
        for error in errors:
            logger.error("%s", error)

    async def close(self) -> None:
        """Refuse new sequences, give the running ones time to end, and stop every model."""
        self._stopping = True
        async with self._control:
            await self._retire(list(self.models()), _QUIET_S)
            self._loaded.clear()

    @property
    def is_alive(self) -> bool:
        return all(model.is_alive for model in self.models())

    @property
    def is_ready(self) -> bool:
        failed = any(reason != "unloaded" for reason in self._why_unavailable.values())
        return not self._stopping and not failed and all(m.is_ready for m in self.models())

    def models(self) -> Iterator[Model]:
        for name in sorted(self._loaded):
            yield from self.versions(name)

    def versions(self, name: str) -> list[Model]:
        return [model for version, model in self._loaded.get(name, {}).items() if version]

    def find(self, name: str, version: str = "") -> Model:
        try:
            return self._loaded[name][version]
        except KeyError:
            which = f" version {version}" if version else ""
            raise UnknownModelError(
                f"Request for unknown model: '{name}'{which} is not found"
            ) from None

    def submit(self, model: Model, request: Request) -> None:
        """Pass on a client's request. While stopping, only sequences under way are served."""
        if self._stopping and (request.start or not (model.stateful and request.sequence_id)):
            raise EngineClosedError("Server is stopping, and accepts no new sequence or request")
        model.submit(request)

    def index(self, only_ready: bool = False) -> list[dict[str, str]]:
        entries = []
        for name in sorted(self._folders().keys() | self._loaded.keys()):
            for model in self.versions(name):
                state = "READY" if model.is_ready else "UNAVAILABLE"
                entries.append({"name": name, "version": model.version, "state": state})
            if name not in self._loaded:
                reason = self._why_unavailable.get(name)
                status = {"state": "UNAVAILABLE", "reason": reason} if reason else {}
                entries.append({"name": name, **status})
        return [entry for entry in entries if not only_ready or entry.get("state") == "READY"]

    async def load(self, name: str, config_json: str | None = None) -> None:
        """Load a model, or load it again. If that fails, the one already loaded stays."""
        self._require_control()
        async with self._control:
            await self._load(name, {}, config_json)

    async def unload(self, name: str, with_steps: bool = False) -> None:
        self._require_control()
        async with self._control:
            names = [name]
            for current in names:
                models = self.versions(current)
                if self._loaded.pop(current, None) or current in self._why_unavailable:
                    self._why_unavailable[current] = "unloaded"
                await self._retire(models)
                if with_steps and models:
                    names += _step_names(models[0].config)

    def _require_control(self) -> None:
        if not self._settings.explicit_control:
            raise ModelControlError(
                "explicit model load / unload is not allowed without --model-control-mode explicit"
            )

    def _folders(self) -> dict[str, Path]:
        """Names from clients are only ever looked up here, so none can lead anywhere else."""
        found: dict[str, Path] = {}
        for root in self._settings.folders:
            try:
                folders = sorted(root.absolute().iterdir())
            except OSError as error:
                raise ModelLoadError(f"cannot read the model repository: {error}") from error
            for folder in folders:
                is_model = folder.is_dir() and not folder.name.startswith((".", "__"))
                if is_model and found.setdefault(folder.name, folder) != folder:
                    raise ModelLoadError(f"model '{folder.name}' is in more than one repository")
        return found

    def _load_once(self, name: str, loads: dict[str, asyncio.Task[None]]) -> asyncio.Task[None]:
        if name not in loads:
            loads[name] = asyncio.create_task(self._load(name, loads))
        return loads[name]

    async def _load(
        self, name: str, loads: dict[str, asyncio.Task[None]], config_json: str | None = None
    ) -> None:
        folder = self._folders().get(name)
        if folder is None:
            raise ModelLoadError(f"failed to load '{name}': the repository has no such model")
        models: list[Model] = []
        try:
            config = read_config(folder, config_json)
            for warning in warnings_about(config):
                logger.warning("%s: %s", folder / CONFIG_FILE, warning)
            await self._load_steps(config, loads)
            for version in versions_to_serve(config, folder):
                models.append(await self._loader.load(deepcopy(config), folder, version))
        except Exception as cause:  # Libraries refuse odd settings with errors of their own.
            await self._retire(models)
            where = f"{folder / CONFIG_FILE}: " if isinstance(cause, ConfigError) else ""
            if name not in self._loaded:
                self._why_unavailable[name] = f"{where}{cause}"
            raise ModelLoadError(f"failed to load '{name}': {where}{cause}") from cause
        replaced = self.versions(name)
        self._loaded[name] = {model.version: model for model in models} | {"": models[-1]}
        self._why_unavailable.pop(name, None)
        logger.info("Loaded '%s', version %s", name, ", ".join(m.version for m in models))
        await self._retire(replaced)

    async def _load_steps(self, config: Message, loads: dict[str, asyncio.Task[None]]) -> None:
        field = "ensemble_scheduling.step"
        missing = [name for name in _step_names(config) if name not in self._loaded]
        if self._reaches(config.name, _step_names(config)):
            raise ConfigError(field, "the ensemble contains itself")
        steps = (self._load_once(name, loads) for name in missing)
        for outcome in await asyncio.gather(*steps, return_exceptions=True):
            if outcome is not None:
                raise ConfigError(field, str(outcome))

    def _reaches(self, goal: str, names: list[str]) -> bool:
        folders, seen = self._folders(), list(names)
        for name in seen:
            with suppress(KeyError, ModelLoadError):  # Loading that step will report it.
                loaded = self._loaded.get(name)
                config = loaded[""].config if loaded else read_config(folders[name])
                seen += {*_step_names(config)} - {*seen}
        return goal in seen

    async def _retire(self, models: list[Model], quiet_s: float = 0.0) -> None:
        def is_in_use(model: Model) -> bool:
            recent = monotonic() - model.last_arrival_s < quiet_s
            return bool(model.open_requests) or (recent and model.has_live_sequences)

        deadline_s = monotonic() + self._settings.exit_timeout_s
        while any(map(is_in_use, models)) and monotonic() < deadline_s:
            await asyncio.sleep(_DRAIN_CHECK_S)
        await asyncio.gather(*(model.close() for model in models))


def _step_names(config: Message) -> list[str]:
    return [step.model_name for step in config.ensemble_scheduling.step]
