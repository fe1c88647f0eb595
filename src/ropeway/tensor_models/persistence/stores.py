"""A store for each model, which no other model, and no changed form of itself, can read.

Nothing here deletes a sequence: one whose model or key is away waits for it to come back.
"""

import os
from collections.abc import Mapping
from hashlib import sha256

from ropeway.storage.directory import StateDirectory
from ropeway.storage.errors import StorageError
from ropeway.storage.records import Records
from ropeway.tensor_models.persistence.private_ids import PrivateIds
from ropeway.tensor_models.persistence.store import Folder, SequenceStore

MAX_AGE_S = 30 * 86_400
_KIND_PREFIX = "sequences-"
# Whose sequences a folder holds. The first release also gave a lone key a folder, under its id.
_NO_KEY = ""
_ANY_KEY = "several"


class SequenceStores:
    """Every model's store. A key's sequences go under private ids, whichever keys there are."""

    def __init__(
        self, directory: StateDirectory, callers: Mapping[str, PrivateIds], shows_private_ids: bool
    ) -> None:
        self._directory = directory
        self._callers = dict(callers)
        self._shows_private_ids = shows_private_ids
        self._refiled: set[tuple[str, bytes, bytes]] = set()
        self._stores: dict[tuple[str, bytes], SequenceStore] = {}
        for kind in directory.record_kinds(_KIND_PREFIX):  # Old ones go, even of a removed model.
            self._records(kind)

    @property
    def lost_count(self) -> int:
        return sum(store.lost_count for store in self._stores.values())

    @property
    def write_error(self) -> StorageError | None:
        return next((one.write_error for one in self._stores.values() if one.write_error), None)

    async def flush(self) -> int:
        """Write what is still in memory. Returns `lost_count`, plus those that it could not."""
        return sum([await one.flush() for one in list(self._stores.values())]) + self.lost_count

    def open(self, name: str, identity: bytes) -> SequenceStore:
        """`identity` changes whenever the model does."""
        if (name, identity) not in self._stores:
            self._stores[name, identity] = SequenceStore(*self._folders(name, identity))
        return self._stores[name, identity]

    def add_caller(self, caller: str, ids: PrivateIds) -> None:
        """Finds what the first release saved for a key that has come back since the start."""
        self._callers[caller] = ids
        for move in list(self._refiled):
            self.refile(*move)
        for (name, identity), store in list(self._stores.items()):
            if (kind := _kind(name, identity, caller)) in self._directory.record_kinds(kind):
                store.add_folder(Folder(self._records(kind), ids.own))

    def has_others(self, name: str, identity: bytes) -> bool:
        """Whether sequences of this name are in any folder but the two that `identity` writes."""
        own = {_kind(name, identity, owner) for owner in (_NO_KEY, _ANY_KEY)}
        kinds = set(self._directory.record_kinds(_prefix(name))) - own
        return any(len(self._records(kind)) for kind in kinds)

    def refile(self, name: str, earlier_identity: bytes, identity: bytes) -> None:
        """Move the sequences that were saved under another identity of the very same model."""
        if earlier_identity != identity:
            self._refiled.add((name, earlier_identity, identity))
            kinds = self._directory.record_kinds(_prefix(name))
            for owner in (_NO_KEY, _ANY_KEY, *self._callers):
                if (kind := _kind(name, earlier_identity, owner)) in kinds:
                    self._records(_kind(name, identity, owner)).take_over(self._records(kind))

    def _folders(self, name: str, identity: bytes) -> list[Folder]:
        if not self._callers:
            return [Folder(self._records(_kind(name, identity, _NO_KEY)))]
        shared = self._records(_kind(name, identity, _ANY_KEY))
        is_alone = not self._shows_private_ids
        first = next(iter(self._callers.values()))
        folders = [Folder(shared, first.private) if is_alone else Folder(shared)]
        kinds = self._directory.record_kinds(_prefix(name))
        for caller, ids in self._callers.items():
            if (kind := _kind(name, identity, caller)) in kinds:
                records = self._records(kind)
                folders.append(Folder(records) if is_alone else Folder(records, ids.own))
        return folders

    def _records(self, kind: str) -> Records:
        return self._directory.records(kind, max_age_s=MAX_AGE_S)


def _prefix(name: str) -> str:
    return f"{_KIND_PREFIX}{sha256(os.fsencode(name)).hexdigest()[:16]}-"


def _kind(name: str, identity: bytes, owner: str) -> str:
    return _prefix(name) + sha256(identity + owner.encode()).hexdigest()[:32]
