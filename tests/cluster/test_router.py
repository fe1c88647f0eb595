"""A language model behind the real router and replica, with plain calls for Ray."""

import asyncio
import sys
from contextlib import asynccontextmanager
from dataclasses import replace
from threading import Event

import httpx
import pytest

from ropeway import GenerationRequest, InferenceEngine
from ropeway.engine.settings import ModelSettings
from ropeway.server.access import ApiKeys
from ropeway.server.asgi.gate import Gate
from ropeway.server.settings import ServerSettings
from ropeway.serving.spec import ModelSpec
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.lora_files import write_tiny_adapter
from tests.support.tiny_models import write_tiny_model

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
    monkeypatch.setattr("ropeway.cluster.replica.log_to_stderr", lambda _: None)
    monkeypatch.setattr("ropeway.cluster.replica.memory_share_bytes", lambda *_: sys.maxsize)
    monkeypatch.setattr(InferenceEngine, "from_pretrained", lambda **_: InferenceEngine(executor))
    return executor


@asynccontextmanager
async def router(settings=SETTINGS):
    """Yields the service, not yet started, and a client of it."""
    handle = Handle()
    replica = handle.replicas["only"] = Replica.__new__(Replica)
    await replica.__init__(settings, 1)
    try:
        making = asyncio.create_task(router_service(handle, settings, None, None))
        await asyncio.sleep(0)
        Fleet.of_application[handle.app_name].on_listed({"only"})
        service, gate = await making, Gate(settings.keys)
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


def test_replicas_load_swap_and_unload_several_models(tmp_path, monkeypatch):
    monkeypatch.setattr("ropeway.cluster.replica.log_to_stderr", lambda _: None)
    monkeypatch.setattr("ropeway.cluster.replica.memory_share_bytes", lambda *_: sys.maxsize)
    models = [
        ModelSpec(ModelSettings(tmp_path / name, threads=1), [name], keep_alive_s=keep_alive_s)
        for name, keep_alive_s in {"llama": 60, "qwen2": 0, "gone": 60}.items()
    ]
    request = {"prompt": "red", "max_tokens": 6, "seed": 1, "ignore_eos": True}
    alone = {}
    for name in ("llama", "qwen2"):
        with InferenceEngine.from_pretrained(write_tiny_model(tmp_path / name, name)) as engine:
            alone[name] = engine.submit(GenerationRequest(**request)).result().text

    async def main():
        async def ask(name):
            return (await client.post("/v1/completions", json=request | {"model": name})).json()

        async def loaded():
            shown = (await client.get("/dashboard/state")).json()["timeline"]["models"]
            return [model["name"] for model in shown if model["is_loaded"]]

        settings = replace(SETTINGS, models=models, max_loaded_models=1)
        async with router(settings) as (service, client), service.lifespan(), asyncio.timeout(60):
            names = ["llama", "qwen2"] * 2
            answers = await asyncio.gather(*map(ask, names))
            assert [one["choices"][0]["text"] for one in answers] == [alone[n] for n in names]
            await ask("llama")
            message = (await ask("gone"))["error"]["message"]
            assert (message.count("could not be loaded"), await loaded()) == (1, ["llama"])
            await ask("qwen2")
            while await loaded():
                await asyncio.sleep(0.01)

    asyncio.run(main())


def test_replicas_apply_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setattr("ropeway.cluster.replica.log_to_stderr", lambda _: None)
    monkeypatch.setattr("ropeway.cluster.replica.memory_share_bytes", lambda *_: sys.maxsize)
    base = write_tiny_model(tmp_path / "base", "llama")
    model = ModelSettings(base, threads=1, lora={"a": write_tiny_adapter(tmp_path / "a", base)})
    request = {"prompt": "red", "max_tokens": 12, "seed": 1, "ignore_eos": True}
    with InferenceEngine.from_pretrained(**vars(model)) as engine:
        alone = engine.generate(GenerationRequest(**request, adapter=a) for a in (None, "a"))
    assert alone[0].text != alone[1].text

    async def main():
        settings = replace(SETTINGS, models=[ModelSpec(model, ["base"])])
        async with router(settings) as (service, client), service.lifespan(), asyncio.timeout(60):
            for name, result in zip(("base", "a"), alone, strict=True):
                answer = await client.post("/v1/completions", json=request | {"model": name})
                assert answer.json()["choices"][0]["text"] == result.text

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
