"""The replicas' model repository, as one."""

import asyncio
import uuid
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from ropeway.cluster.fleet import Fleet, Member, ReplicaLostError
from ropeway.cluster.messages import Catalogue, Control, FindEnded, Report, Stop
from ropeway.cluster.remote_model import RemoteModel
from ropeway.core.errors import RopewayError
from ropeway.storage.errors import StorageError
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.settings import RepositorySettings

_JOIN_S = 60.0
_FIND_ENDED_S = 10.0


class RemoteRepository(Repository):
    """The router's repository. It reads no folder, since its machine need not have one."""

    def __init__(
        self, fleet: Fleet, catalogue: Catalogue, settings: RepositorySettings, *, owns_fleet: bool
    ) -> None:
        """A router that `owns_fleet` starts after its replicas, and they stop with it."""
        super().__init__(replace(settings, folders=(), files=(), startup_models=()))
        self._fleet = fleet
        self._owns_fleet = owns_fleet
        self._joined_by_s = monotonic() + (0 if owns_fleet else _JOIN_S)
        self._index = catalogue.index
        self._list(catalogue)
        fleet.spawn(self._take_reports())

    @property
    def is_ready(self) -> bool:
        reports = (member.report for member in self._fleet.serving)
        return not self._stopping and any(report and report.is_ready for report in reports)

    def index(self, only_ready: bool = False) -> list[dict[str, str]]:
        entries = [entry for entry in super().index() if entry["name"] in self._added]
        entries = sorted([*entries, *self._index], key=lambda entry: entry["name"])
        return [entry for entry in entries if not only_ready or entry.get("state") == "READY"]

    async def load(self, name: str, config_json: str | None = None) -> None:
        await self._control_all(Control(uuid.uuid4().hex, name, True, config_json))

    async def unload(self, name: str, with_steps: bool = False) -> None:
        await self._control_all(Control(uuid.uuid4().hex, name, False, with_steps=with_steps))

    async def _close(self) -> None:
        models = [m for m in self.models() if isinstance(m, RemoteModel) and m.store is not None]
        members = [m for m in self._fleet.members.values() if m.report] if models else []
        await asyncio.gather(*(self._forget_ended(member, models) for member in members))
        stops = [self._stop(member) for member in members if self._owns_fleet]
        outcomes = await asyncio.gather(super()._close(), *stops, return_exceptions=True)
        if errors := [outcome for outcome in outcomes if outcome is not None]:
            raise StorageError("; ".join(map(str, errors))) from errors[0]

    async def _forget_ended(self, member: Member, models: list[RemoteModel]) -> None:
        """Spares a record for each sequence that has expired unseen. One too many does no harm."""
        with suppress(RopewayError, TimeoutError):
            for model in models:
                if member.directory_id and (ids := model.idle_ids(member.directory_id)):
                    asking = self._fleet.call(member, FindEnded(ids), model.forget)
                    await asyncio.wait_for(asking, _FIND_ENDED_S)

    async def _stop(self, member: Member) -> None:
        try:
            await self._fleet.ask(member, Stop())
        except ReplicaLostError:
            if member.report and member.report.has_live_sequences:
                raise StorageError("a replica stopped before it had saved its sequences") from None

    async def _control_all(self, order: Control) -> None:
        self._require_control(order.name)
        fleet = self._fleet
        async with self._control:
            members = await fleet.candidates()
            members += [m for m in fleet.members.values() if m.report is None]
            before = dict(fleet.controls)
            fleet.controls.pop(order.name, None)
            fleet.controls[order.name] = order  # Now, for a replica that joins meanwhile.
            asked = (fleet.ask(member, order) for member in members)
            outcomes = await asyncio.gather(*asked, return_exceptions=True)
            answers = [one for one in outcomes if not isinstance(one, ReplicaLostError)] or outcomes
            for answer in answers:
                if isinstance(answer, BaseException):
                    fleet.controls = before
                    raise answer
            assert isinstance(answers[0], Catalogue)
            await self._replace(self._list(answers[0], order.name))

    def _list(self, catalogue: Catalogue, reloaded_name: str = "") -> list[Model]:
        """Returns the models that are no longer served."""
        self._index = catalogue.index
        kept = {name for name, _ in catalogue.listings} - {reloaded_name} | self._added
        replaced = [model for model in self.models() if model.name not in kept]
        self._loaded = {name: versions for name, versions in self._loaded.items() if name in kept}
        for (name, version), listing in catalogue.listings.items():
            if version not in (versions := self._loaded.setdefault(name, {})):
                identity = f"holders {version}".encode() if listing.saves_sequences else None
                store = self.store_for(name, identity)
                model = RemoteModel(self._fleet, version, listing, store, self._joined_by_s)
                versions[version] = versions[""] = model
        return replaced

    async def _take_reports(self) -> None:
        while True:
            self._take(await self._fleet.reports.get())

    def _take(self, report: Report) -> None:
        if not self._control.locked():
            self._index = report.index
        for (name, version), state in report.models.items():
            if model := self._loaded.get(name, {}).get(version):
                for size, new in state.new_executions.items():
                    phases = new.seconds, new.input_s, new.output_s
                    model.statistics.executions[size].add(*phases, new.count)
