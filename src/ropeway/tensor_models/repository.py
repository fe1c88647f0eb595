"""Folders of models, and which of them are loaded."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from time import monotonic

from ropeway.core.errors import EngineClosedError, ModelLoadError
from ropeway.storage.errors import StorageError
from ropeway.tensor_models.config.checks import (
    PARKING_PARAMETER,
    has_state_to_save,
    wants_parking,
    warnings_about,
)
from ropeway.tensor_models.config.messages import ConfigError, Message
from ropeway.tensor_models.config.reading import CONFIG_FILE, read_config, versions_to_serve
from ropeway.tensor_models.errors import (
    ModelControlError,
    UnknownModelError,
    UnsupportedRequestError,
)
from ropeway.tensor_models.loading import Loader
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.persistence.identity import (
    identity_of,
    identity_of_every_file,
    identity_of_file,
)
from ropeway.tensor_models.persistence.private_ids import PrivateIds
from ropeway.tensor_models.persistence.store import SequenceStore
from ropeway.tensor_models.persistence.stores import SequenceStores
from ropeway.tensor_models.request import Request
from ropeway.tensor_models.runtimes.onnx_file import config_from_graph
from ropeway.tensor_models.runtimes.python.metric_store import CustomMetrics
from ropeway.tensor_models.settings import RepositorySettings

logger = logging.getLogger(__name__)

# At shutdown, a sequence that has been silent for this long is not waited for.
_QUIET_S = 1.0
_DRAIN_CHECK_S = 0.02
# Even in a hurry an ensemble gets this long, as its sequences are saved only between requests.
_HALFWAY_S = 1.0
_STOPPING = "Server is stopping, and accepts no new request"


class Repository:
    """The models that Triton's protocol serves, by name and version."""

    def __init__(self, settings: RepositorySettings) -> None:
        self._settings = settings
        self.custom_metrics = CustomMetrics()
        self._loader = Loader(
            self.find, settings.max_backlog, settings.aging_s, self.custom_metrics
        )
        self._loaded: dict[str, dict[str, Model]] = {}
        """By name, then by version. The latest is also under ""."""
        self._why_unavailable: dict[str, str] = {}
        self._control = asyncio.Lock()
        self._stopping = False
        self.stop_listeners: set[Callable[[], None]] = set()
        """Called when `close` begins, before any sequence is saved."""
        self._is_hurried = False
        self._private_ids = {id_: PrivateIds(secret) for id_, secret in settings.callers.items()}
        self.shows_private_ids = len(settings.callers) > 1 or settings.callers_may_change
        """Whether models get private sequence ids, in place of the clients' own."""
        self._added: set[str] = set()
        directory = settings.state_directory
        self._stores = directory and SequenceStores(
            directory, self._private_ids, self.shows_private_ids
        )

    @property
    def saves_state(self) -> bool:
        return self._stores is not None

    def private_ids(self, caller_id: str, secret: bytes) -> PrivateIds:
        """A key's, which may have been added since the start."""
        if caller_id not in self._private_ids:
            ids = PrivateIds(secret)
            if self._stores:
                self._stores.add_caller(caller_id, ids)
            self._private_ids[caller_id] = ids
        return self._private_ids[caller_id]

    def store_for(self, name: str, identity: bytes | None) -> SequenceStore | None:
        """Where a model that has no folder saves its sequences. With no `identity`, nowhere."""
        return self._stores.open(name, identity) if self._stores and identity else None

    def add(self, model: Model) -> None:
        """Serve a model that has no folder."""
        if model.name in self._folders():
            raise ModelLoadError(
                f"'{model.name}' names both the language model and a model in the repository. "
                "Give the language model another --served-model-name."
            )
        self._added.add(model.name)
        self._loaded[model.name] = {model.version: model, "": model}

    async def start(self) -> None:
        names = list(self._folders())
        if self._settings.explicit_control and "*" not in self._settings.startup_models:
            names = [*self._settings.startup_models, *(f.path.stem for f in self._settings.files)]
        elif not names and self._settings.folders:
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
        """Refuse new sequences, save the live ones or give them time to end, and stop.

        To cancel this ends the open requests, but it still returns only when the saving is done.
        Raises `StorageError` if any sequence that was to be saved has not been.
        """
        self._stopping = True
        for listener in list(self.stop_listeners):
            listener()
        task = asyncio.current_task()
        self._is_hurried = bool(task and task.cancelling())
        closing = asyncio.create_task(self._close())
        cancellation = None
        while not closing.done():
            try:
                await asyncio.wait([closing])
            except asyncio.CancelledError as error:
                self._is_hurried, cancellation = True, error
        closing.result()
        if cancellation:
            raise cancellation

    @property
    def is_alive(self) -> bool:
        return self._stopping or all(model.is_alive for model in self.models())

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
            # The language model may drain for longer. A client retries this elsewhere, not a 404.
            if self._stopping and not self._loaded:
                raise EngineClosedError(_STOPPING) from None
            which = f" version {version}" if version else ""
            raise UnknownModelError(
                f"Request for unknown model: '{name}'{which} is not found"
            ) from None

    def submit(self, model: Model, request: Request) -> None:
        """Pass on a client's request. While stopping, only sequences that must end are served."""
        if self._stopping:
            is_under_way = model.stateful and request.sequence_id and not request.start
            if not is_under_way or model.outlasts_restart:
                raise EngineClosedError(_STOPPING)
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
        self._require_control(name)
        async with self._control:
            await self._load(name, {}, config_json)

    async def unload(self, name: str, with_steps: bool = False) -> None:
        self._require_control(name)
        async with self._control:
            names = [name]
            for current in names:
                models = self.versions(current)
                if self._loaded.pop(current, None) or current in self._why_unavailable:
                    self._why_unavailable[current] = "unloaded"
                await self._replace(models)
                if with_steps and models:
                    names += [n for n in _step_names(models[0].config) if n not in self._added]

    async def _close(self) -> None:
        lost_before = self._stores.lost_count if self._stores else 0
        for model in self.models():
            model.save_sequences()
        while self._control.locked() and not self._is_hurried:
            await asyncio.sleep(_DRAIN_CHECK_S)
        models = list(self.models())
        for model in models:  # Again, for one that was loading.
            model.save_sequences()
        await self._retire(models, _QUIET_S)
        self._loaded.clear()
        await self._loader.environments.close()
        if self._stores and (count := await self._stores.flush() - lost_before):
            cause = self._stores.write_error or "they were cut off halfway through a request"
            raise StorageError(f"{count} live sequences could not be saved: {cause}")

    def _require_control(self, name: str) -> None:
        if self._stopping:
            raise EngineClosedError(_STOPPING)
        if name in self._added:
            raise UnsupportedRequestError(f"'{name}' is served for as long as the server runs")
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
        for file in self._settings.files:
            if found.setdefault(file.path.stem, file.path) != file.path:
                raise ModelLoadError(f"more than one model is named '{file.path.stem}'")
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
        file = next((file for file in self._settings.files if file.path == folder), None)
        try:
            if file is None:
                config = read_config(folder, config_json)
            elif config_json is None:
                config = await asyncio.to_thread(config_from_graph, file)
            else:
                raise ModelLoadError("a model that has no repository takes no configuration")
            for warning in warnings_about(config):
                logger.warning("%s: %s", folder / CONFIG_FILE, warning)
            await self._load_steps(config, loads)
            for version in [1] if file else versions_to_serve(config, folder):
                models.append(await self._load_version(config, folder, version))
        except Exception as cause:  # Libraries refuse odd settings with errors of their own.
            await self._retire(models)
            where = (
                f"{folder / CONFIG_FILE}: " if isinstance(cause, ConfigError) and not file else ""
            )
            if name not in self._loaded:
                self._why_unavailable[name] = f"{where}{cause}"
            raise ModelLoadError(f"failed to load '{name}': {where}{cause}") from cause
        replaced = self.versions(name)
        self._loaded[name] = {model.version: model for model in models} | {"": models[-1]}
        self._why_unavailable.pop(name, None)
        logger.info("Loaded '%s', version %s", name, ", ".join(m.version for m in models))
        await self._replace(replaced)

    async def _load_version(self, config: Message, folder: Path, version: int) -> Model:
        store = None
        if self._stores and has_state_to_save(config):
            identity = await asyncio.to_thread(_identify, self._stores, config, folder, version)
            store = self._stores.open(config.name, identity)
        elif wants_parking(config) and not self._stores:
            logger.warning(
                "%s: %s has no effect without --state-dir", folder / CONFIG_FILE, PARKING_PARAMETER
            )
        return await self._loader.load(deepcopy(config), folder, version, store)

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

    async def _replace(self, models: list[Model]) -> None:
        for model in models:
            model.is_replaced = True
        await self._retire(models)

    async def _retire(self, models: list[Model], quiet_s: float = 0.0) -> None:
        def is_in_use(model: Model) -> bool:
            recent = monotonic() - model.last_arrival_s < quiet_s
            is_saving = self._stopping and model.outlasts_restart
            return bool(model.open_requests) or ((recent or is_saving) and model.has_live_sequences)

        deadline_s = monotonic() + self._settings.exit_timeout_s
        while any(map(is_in_use, models)) and monotonic() < deadline_s:
            if self._is_hurried:
                is_halfway = any(m.open_requests and _step_names(m.config) for m in models)
                deadline_s = min(deadline_s, monotonic() + _HALFWAY_S * is_halfway)
            await asyncio.sleep(_DRAIN_CHECK_S)
        await asyncio.gather(*(model.close() for model in models))
        for model in models:
            if model.store is not None:
                await model.store.settle()


def _identify(stores: SequenceStores, config: Message, folder: Path, version: int) -> bytes:
    """Also brings along the sequences that were saved when every file counted as the model."""
    if folder.is_file():
        return identity_of_file(config, folder)
    identity = identity_of(config, folder, version)
    if stores.has_others(config.name, identity):
        with suppress(PermissionError):  # With such a file there, none could have been saved.
            stores.refile(config.name, identity_of_every_file(config, folder, version), identity)
    return identity


def _step_names(config: Message) -> list[str]:
    return [step.model_name for step in config.ensemble_scheduling.step]
