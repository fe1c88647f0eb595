"""Gets a request the lease that keeps its model loaded while it is prepared and run."""

import asyncio
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from starlette.requests import ClientDisconnect, Request

from ropeway.core.priority import Priority
from ropeway.server.access import caller_of
from ropeway.server.llm.dialect import Dialect
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.served_model import ServedModel


class Demand(NamedTuple):
    """What a body asks of the registry. Fields that are not valid are its handler's to refuse."""

    name: str | None
    priority: Priority
    keep_alive_s: float | None

    @classmethod
    def of(cls, fields: dict[str, Any], dialect: Dialect) -> "Demand":
        from ropeway.server.llm.bodies import (
            requested_priority,
        )  # Its validators are slow to build.

        return cls(model_name(fields), requested_priority(fields), dialect.keep_alive_s(fields))


def model_name(fields: dict[str, Any]) -> str | None:
    name = fields.get("model")
    return name if isinstance(name, str) else None


async def lease_for(
    request: Request, registry: ModelRegistry, demand: Demand
) -> AbstractContextManager[ServedModel]:
    """For a request whose body has been read. A client that leaves stops waiting for a swap."""
    waiter = asyncio.timeout(None)

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        waiter.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        async with waiter:
            priority = caller_of(request.scope).allowed(demand.priority)
            return await registry.lease(demand.name, priority, demand.keep_alive_s)
    except TimeoutError:
        raise ClientDisconnect from None
    finally:
        watching.cancel()
