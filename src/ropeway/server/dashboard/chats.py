"""Which requests are a dashboard's own chat.

A queued request's id comes only with its response's headers, which wait. So the page names each
message in a header, and asks by that name.
"""

from collections import OrderedDict

from starlette.types import Scope

from ropeway.server.access import caller_of

_HEADER = b"x-dashboard-chat"
_MAX_REMEMBERED = 1024
_MAX_NAME_BYTES = 64


class ChatRequests:
    """The ids of the latest requests that had the header, each for its own caller alone."""

    def __init__(self) -> None:
        self._ids = OrderedDict[tuple[str | None, bytes], str]()

    def add(self, caller_id: str | None, name: bytes, request_id: str) -> None:
        self._ids[caller_id, name[:_MAX_NAME_BYTES]] = request_id
        if len(self._ids) > _MAX_REMEMBERED:
            self._ids.popitem(last=False)

    def find(self, caller_id: str | None, name: str) -> str | None:
        return self._ids.get((caller_id, name.encode()))


def note_if_chat(scope: Scope, request_id: str) -> None:
    for header, name in scope["headers"]:
        if header == _HEADER:
            scope["app"].state.chat_requests.add(caller_of(scope).id, name, request_id)
