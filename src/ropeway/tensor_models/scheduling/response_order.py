"""Releasing responses in the order of their requests."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from ropeway.tensor_models.request import Response


@dataclass(slots=True, eq=False)
class _Place:
    respond: Callable[[Response], None]
    group: Hashable
    line: "deque[_Place]"
    order: "ResponseOrder"
    held: list[Response] = field(default_factory=list)

    def __call__(self, response: Response) -> None:
        self.held.append(response)
        if self.line[0] is self:
            self.order._release(self.line, self.group)


class ResponseOrder:
    """One line of requests, out of which a group that is stuck can step aside into its own."""

    def __init__(self) -> None:
        self._main: deque[_Place] = deque()
        self._aside: dict[Hashable, deque[_Place]] = {}

    def __len__(self) -> int:
        return len(self._main)

    def enlist(
        self, respond: Callable[[Response], None], group: Hashable = None
    ) -> Callable[[Response], None]:
        """Wrap `respond`, so that it is called only after those enlisted earlier are done."""
        line = self._aside.get(group, self._main) if self._aside else self._main
        place = _Place(respond, group, line, self)
        line.append(place)
        return place

    def step_aside(self, group: Hashable) -> None:
        """Until it has no request open, the group waits for no other and holds no other up."""
        line = deque(place for place in self._main if place.group == group)
        if not line:
            return
        others = [place for place in self._main if place.group != group]
        self._main.clear()
        self._main.extend(others)
        for place in line:
            place.line = line
        self._aside[group] = line
        self._release(line, group)
        self._release(self._main, None)

    def _release(self, line: deque[_Place], group: Hashable) -> None:
        while line and line[0].held:
            place = line[0]
            response = place.held.pop(0)
            if response.final:
                line.popleft()
            place.respond(response)
        if not line and self._aside.get(group) is line:
            del self._aside[group]
