"""A language model behind the real router and replica, with plain calls for Ray."""

import asyncio
from contextlib import asynccontextmanager
from threading import Event

import httpx
import pytest

from ropeway import InferenceEngine
from ropeway.engine.settings import ModelSettings
from ropeway.server.access import ApiKeys
from ropeway.server.asgi.gate import Gate
from ropeway.server.settings import ServerSettings
from ropeway.serving.spec import ModelSpec
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor

pytest.importorskip("ray", reason="The cluster extra is not installed.")

from ropeway.cluster.fleet import Fleet
from ropeway.cluster.router import router_service
from tests.cluster.test_restart import Handle, Replica

SETTINGS = ServerSettings(
    models=[ModelSpec(ModelSettings("fake"), ["fake"])],
    repository=RepositorySettings((), exit_timeout_s=0),
    keys=ApiKeys(["mine", "theirs"]),
)


@pytest.fixture
def executor(monkeypatch):
    executor = ScriptedExecutor(TOKENIZER.encode("one two"))
    monkeypatch.setattr("ropeway.cluster.replica.log_to_stderr", lambda: None)
    monkeypatch.setattr("ropeway.cluster.replica.memory_share_bytes", lambda *_: None)
    monkeypatch.setattr(InferenceEngine, "from_pretrained", lambda **_: InferenceEngine(executor))
    return executor


@asynccontextmanager
async def router():
    """Yields the service, not yet started, and a client of it."""
    handle = Handle()
    replica = handle.replicas["only"] = Replica.__new__(Replica)
    await replica.__init__(SETTINGS, 1)
    try:
        making = asyncio.create_task(router_service(handle, SETTINGS, None, None))
        await asyncio.sleep(0)
        Fleet.of_application[handle.app_name].on_listed({"only"})
        service, gate = await making, Gate(SETTINGS.keys)
        gate.open(service)
        transport, headers = httpx.ASGITransport(gate), {"x-api-key": "mine"}
        async with httpx.AsyncClient(
            transport=transport, base_url="http://x", headers=headers
        ) as c:
            yield service, c
    finally:
        await replica.stop()


def test_it_serves_dialects_sequences_and_each_callers_own_dashboard(executor):
    async def main():
        async with router() as (service, client), service.lifespan():
            answer = await client.post("/v1/completions", json={"prompt": "red"})
            assert answer.json()["choices"][0]["text"] == "one two"
            for key, is_shown in (("mine", True), ("theirs", False)):
                state = await client.get("/dashboard/state", headers={"x-api-key": key})
                assert (answer.headers["x-request-id"] in state.text) == is_shown
            for is_start in (True, False):
                parameters = {"sequence_id": 7, "sequence_start": is_start}
                body = {"text_input": "red", "parameters": parameters}
                (await client.post("/v2/models/fake/generate", json=body)).raise_for_status()
            lanes = (await client.get("/dashboard/state")).json()["timeline"]["requests"]
            _, first, second = sorted(lanes, key=lambda lane: lane["number"])
            assert second["prompt_tokens"] > first["prompt_tokens"] + first["completion_tokens"]

    asyncio.run(main())


def test_a_stop_ends_the_requests_that_are_out_of_time(executor):
    has_begun, may_go_on = Event(), Event()
    executor.before_step = lambda batch: (has_begun.set(), may_go_on.wait(30))

    async def main():
        async with router() as (service, client):
            async with service.lifespan():
                cut = asyncio.create_task(client.post("/v1/completions", json={"prompt": "red"}))
                assert await asyncio.to_thread(has_begun.wait, 30)
            may_go_on.set()
            late = await client.post("/v1/completions", json={"prompt": "red"})
            assert [(await cut).status_code, late.status_code] == [503, 503]

    asyncio.run(main())
