"""The replicas' model repository, as one."""

import asyncio
import uuid
from dataclasses import replace

from ropeway.cluster.fleet import Fleet, ReplicaLostError
from ropeway.cluster.messages import Catalogue, Control, Report
from ropeway.cluster.remote_model import RemoteModel
from ropeway.tensor_models.model import Model
from ropeway.tensor_models.repository import Repository
from ropeway.tensor_models.settings import RepositorySettings


class RemoteRepository(Repository):
    """It reads no folder, since the router's machine need not have one."""

    def __init__(self, fleet: Fleet, catalogue: Catalogue, settings: RepositorySettings) -> None:
        super().__init__(replace(settings, folders=(), startup_models=()))
        self._fleet = fleet
        self._index = catalogue.index
        self._list(catalogue)
        fleet.on_report = self._take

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
                versions[version] = versions[""] = RemoteModel(self._fleet, version, listing)
        return replaced

    def _take(self, report: Report) -> None:
        if not self._control.locked():
            self._index = report.index
        for (name, version), state in report.models.items():
            if model := self._loaded.get(name, {}).get(version):
                for size, new in state.new_executions.items():
                    model.statistics.executions[size].count += new.count
                    model.statistics.executions[size].seconds += new.seconds
