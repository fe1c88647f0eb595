"""The policy that decides which models are loaded. It owns no thread, lock or clock.

A request claims its model, and releases it when it has been answered. Claims that must wait are
ranked by arrival, with a head start for priority. The first of them decides what is loaded next.
If that needs room, the model that is to give way takes no claim that ranks behind, so it runs dry.
"""

import math
from bisect import insort
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from ropeway.core.priority import Priority

_WITHOUT_AGING_S = 1e9


class State(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    UNLOADING = auto()


@dataclass(eq=False, slots=True)
class Claim:
    """One request's need of a model."""

    model: str
    rank_s: float
    """The least goes first."""
    keep_alive_s: float
    is_default: bool
    """Its request named no `keep_alive_s`, so one that an earlier request named still holds."""
    is_granted: bool = False


class Grant(NamedTuple):
    """The claim's request may run. Its model stays loaded until the claim is released."""

    claim: Claim


class Load(NamedTuple):
    """To be answered with `loaded`, `load_failed` or `load_needs_room`.

    It is tried even without a slot, so that a model that can never load displaces no other.
    """

    model: str
    has_slot: bool
    is_alone: bool
    """There is no more room to be had."""


class Unload(NamedTuple):
    """To be answered with `unloaded`."""

    model: str


Action = Grant | Load | Unload


@dataclass(slots=True)
class _Model:
    state: State = State.UNLOADED
    user_count: int = 0
    last_used_s: float = 0.0
    keep_alive_s: float = 0.0

    @property
    def expires_s(self) -> float:
        is_idle = self.state is State.LOADED and not self.user_count
        return self.last_used_s + self.keep_alive_s if is_idle else math.inf


class Residency:
    """Call `plan` after every other method that changes it, and at `next_due_s`.

    `aging_s` is the wait that is worth one class of priority. With 0, no wait is.
    """

    def __init__(self, max_loaded: int | None, aging_s: float) -> None:
        self.waiting: list[Claim] = []
        """By rank."""
        self._max_loaded = max_loaded or math.inf
        self._aging_s = aging_s or _WITHOUT_AGING_S
        self._models: dict[str, _Model] = {}
        self._short_of_room: str | None = None
        self._has_gained_room = False
        """Since the latest load began."""
        self._giving_way: str | None = None

    @property
    def next_due_s(self) -> float:
        return min((model.expires_s for model in self._models.values()), default=math.inf)

    @property
    def has_claims(self) -> bool:
        return bool(self.waiting) or any(model.user_count for model in self._models.values())

    def expires_in_s(self, name: str, now: float) -> float:
        """For a model in use, as if its requests ended now."""
        model = self._models[name]
        return min(model.keep_alive_s, max(0.0, model.expires_s - now))

    def claim(
        self,
        name: str,
        priority: Priority,
        keep_alive_s: float,
        now: float,
        *,
        is_default: bool = False,
    ) -> Claim:
        self._models.setdefault(name, _Model())
        claim = Claim(name, now - priority * self._aging_s, keep_alive_s, is_default)
        insort(self.waiting, claim, key=lambda claim: claim.rank_s)
        return claim

    def release(self, claim: Claim, now: float) -> None:
        """Ends a claim, whether it was granted, is waiting or was refused."""
        if claim.is_granted:
            claim.is_granted, model = False, self._models[claim.model]
            model.user_count, model.last_used_s = model.user_count - 1, now
        elif claim in self.waiting:
            self.waiting.remove(claim)

    def unload_when_idle(self, name: str) -> None:
        if model := self._models.get(name):
            model.keep_alive_s = 0.0

    def loaded(self, name: str, now: float) -> list[Grant]:
        """All who waited for it get their turn, so that every load is of use."""
        model = self._models[name]
        model.state, model.last_used_s = State.LOADED, now
        return [self._grant(claim) for claim in self._claims_of(name)]

    def load_failed(self, name: str) -> list[Claim]:
        """Returns the claims that are refused."""
        self._models[name].state = State.UNLOADED
        refused = self._claims_of(name)
        self.waiting = [claim for claim in self.waiting if claim.model != name]
        return refused

    def load_needs_room(self, name: str) -> None:
        self._models[name].state = State.UNLOADED
        self._short_of_room = None if self._has_gained_room else name

    def unloaded(self, name: str) -> None:
        self._models[name].state = State.UNLOADED
        self._short_of_room, self._has_gained_room = None, True

    def plan(self, now: float) -> list[Action]:
        actions: list[Action] = []
        giving_way, self._giving_way = self._giving_way, None
        is_first = True
        for claim in list(self.waiting):
            if self._models[claim.model].state is State.LOADED:
                if claim.model != self._giving_way:
                    actions.append(self._grant(claim))
            elif is_first:
                is_first = False
                if action := self._step_towards(claim, giving_way):
                    actions.append(action)
        actions += [self._unload(name) for name, m in self._models.items() if m.expires_s <= now]
        return actions

    def _step_towards(self, claim: Claim, giving_way: str | None) -> Load | Unload | None:
        """One load at a time, and none beside an unload, so that each finds the memory settled."""
        if self._in(State.LOADING) or self._in(State.UNLOADING):
            return None
        loaded = self._in(State.LOADED)
        if self._short_of_room != claim.model:
            model = self._models[claim.model]
            model.state, model.keep_alive_s = State.LOADING, claim.keep_alive_s
            self._short_of_room, self._has_gained_room = None, False
            return Load(claim.model, len(loaded) < self._max_loaded, is_alone=not loaded)
        loaded.sort(key=lambda name: self._models[name].last_used_s)
        if idle := [name for name in loaded if not self._models[name].user_count]:
            return self._unload(idle[0])
        # The choice must hold, or busy models would take turns at it and none would run dry.
        self._giving_way = giving_way if giving_way in loaded else loaded[0]
        return None

    def _grant(self, claim: Claim) -> Grant:
        self.waiting.remove(claim)
        claim.is_granted, model = True, self._models[claim.model]
        model.user_count += 1
        if not claim.is_default:
            model.keep_alive_s = claim.keep_alive_s
        return Grant(claim)

    def _unload(self, name: str) -> Unload:
        self._models[name].state = State.UNLOADING
        return Unload(name)

    def _claims_of(self, name: str) -> list[Claim]:
        return [claim for claim in self.waiting if claim.model == name]

    def _in(self, state: State) -> list[str]:
        return [name for name, model in self._models.items() if model.state is state]
