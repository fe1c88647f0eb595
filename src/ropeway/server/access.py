"""Who a request is from, and what they may ask for, on any transport."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ropeway.core.errors import RopewayError
from ropeway.core.priority import Priority
from ropeway.core.request import GenerationRequest

KEY_SUBPROTOCOL = "bearer."
"""With a percent-encoded key after it, the one way for a page's WebSocket to send a key."""
_PRIORITY_OF_NAME = {priority.name.lower(): priority for priority in Priority}


class AuthenticationError(RopewayError):
    """The request has no API key, or one that this server does not know."""


@dataclass(slots=True, eq=False)
class Caller:
    """The holder of one key. It changes with the key file, so that open streams follow that."""

    id: str | None = None
    """Follows from the key alone, so it outlasts a restart. None on a server without keys."""
    highest_priority: Priority = Priority.CRITICAL
    secret: bytes = field(default=b"", repr=False)
    """Also follows from the key, but unlike `id` is never logged or shown."""
    is_revoked: bool = False

    def allowed(self, priority: Priority) -> Priority:
        """A request that asks for more is served in the highest class that its key has."""
        return min(priority, self.highest_priority)

    def own(self, request: GenerationRequest) -> GenerationRequest:
        """The request as this caller's: in a class that they may use, and a cache of their own."""
        if self.id is None:
            return request
        return replace(
            request,
            caller=self.id,
            priority=self.allowed(request.priority),
            cache_salt=self.salted(request.cache_salt),
        )

    def salted(self, cache_salt: str | None) -> str | None:
        return cache_salt if self.id is None else f"{self.secret.hex()}:{cache_salt or ''}"


ANYONE = Caller()


class ApiKeys:
    """Each entry is `KEY` or `KEY:PRIORITY`. With no entries, every request is from `ANYONE`.

    `saved` are the entries of a file. If `file` names it, they are replaced when it changes.
    """

    def __init__(
        self, entries: Iterable[str] = (), saved: Iterable[str] = (), file: Path | None = None
    ) -> None:
        self.file = file
        self.caller_of_id: dict[str | None, Caller] = {}
        """Revoked ones too, whose requests may still be running."""
        self._given = _priorities(entries, {})
        self._priority_of_digest: dict[bytes, Priority] = {}
        self._caller_of_digest: dict[bytes, Caller] = {}
        self.replace_saved(saved)

    def __bool__(self) -> bool:
        return bool(self.caller_of_id)  # A server that has had keys never opens.

    @property
    def callers(self) -> tuple[Caller, ...]:
        return tuple(self._caller_of_digest.values())

    def replace_saved(self, entries: Iterable[str]) -> bool:
        """Returns whether that changed anything. After a `ValueError`, nothing has changed."""
        priorities = _priorities(entries, self._given)
        if priorities == self._priority_of_digest:
            return False
        for digest in self._caller_of_digest.keys() - priorities.keys():
            self._caller_of_digest.pop(digest).is_revoked = True
        for digest, priority in priorities.items():
            new = Caller(digest.hex()[:16], secret=digest[16:])
            caller = self._caller_of_digest[digest] = self.caller_of_id.setdefault(new.id, new)
            caller.highest_priority, caller.is_revoked = priority, False
        self._priority_of_digest = priorities
        return True

    def identify(self, authorization: bytes | None, api_key: bytes | None = None) -> Caller:
        """Takes the `authorization` and `x-api-key` headers. Raises `AuthenticationError`."""
        if not self:
            return ANYONE
        scheme, _, token = (authorization or b"").partition(b" ")
        keys = [key for key in (token if scheme.lower() == b"bearer" else None, api_key) if key]
        for key in keys:
            # Looked up by digest, so the time taken says nothing of how much of a key was right.
            if caller := self._caller_of_digest.get(hashlib.sha256(key.strip()).digest()):
                return caller
        if keys:
            raise AuthenticationError("The API key is not valid.")
        raise AuthenticationError("An API key is needed. Send `Authorization: Bearer KEY`.")


def _priorities(entries: Iterable[str], earlier: Mapping[bytes, Priority]) -> dict[bytes, Priority]:
    """Each key's highest class, by the key's digest."""
    priorities = dict(earlier)
    for number, entry in enumerate(entries, start=1):
        key, has_priority, name = entry.partition(":")
        if not (key and all("!" <= character <= "~" for character in key)):
            raise ValueError(f"API key {number} must be ASCII, without spaces, and not empty.")
        priority = _PRIORITY_OF_NAME.get(name.lower()) if has_priority else Priority.CRITICAL
        if priority is None:
            names = ", ".join(_PRIORITY_OF_NAME)
            raise ValueError(f"What follows the colon in API key {number} must be one of {names}.")
        if priorities.setdefault(hashlib.sha256(key.encode()).digest(), priority) != priority:
            raise ValueError(f"API key {number} was given before, with another priority.")
    return priorities


def caller_of(scope: Mapping[str, Any]) -> Caller:
    """The caller of an HTTP request that has reached a route."""
    caller: Caller = scope.get("caller", ANYONE)
    return caller
