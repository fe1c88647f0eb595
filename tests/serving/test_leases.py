"""What clients see of a model's loads, and how long their requests keep it loaded."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from ropeway.core.errors import EngineClosedError, ModelLoadError
from ropeway.core.request import GenerationRequest
from ropeway.engine.engine import InferenceEngine
from ropeway.engine.settings import ModelSettings
from ropeway.server.llm.answer import Answer, Exchange
from ropeway.server.monitoring.engines import LocalEngines
from ropeway.serving.engine_loader import start_engine_on_demand
from ropeway.serving.registry import ModelRegistry
from ropeway.serving.residency import Load
from ropeway.serving.response_store import ResponseStore
from ropeway.serving.spec import ModelSpec
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor


def test_only_the_log_has_the_folder_of_a_model_that_fails(tmp_path, caplog):
    folder = tmp_path / "private files" / "broken"
    folder.mkdir(parents=True)
    spec = ModelSpec(ModelSettings(str(folder)), ["public"])
    with pytest.raises(ModelLoadError, match="broken") as caught:
        start_engine_on_demand(spec, Load("public", has_slot=True, is_alone=True))
    assert "private" not in str(caught.value)
    assert str(folder) in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_the_end_does_not_hold_its_model(stream):
    lease, release, was_released = ExitStack(), mock.Mock(), []
    lease.callback(release)
    writer = mock.Mock(**{"whole.return_value": {}})

    async def send(message):
        was_released.append(release.called)

    with InferenceEngine(ScriptedExecutor(TOKENIZER.encode("one two"))) as engine:
        request = engine.pipeline.prepare(GenerationRequest(prompt="red"))
        answer = Answer(engine.backend, Exchange([request], writer, stream), lease)
        asyncio.run(answer({"type": "http", "headers": []}, asyncio.Event().wait, send))
    assert was_released[-1]


def test_draining_refuses_requests_before_it_has_a_thread_to_wait_on():
    async def drain(registry, engine):
        loop, is_free = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, is_free.wait)
        draining = asyncio.create_task(registry.drain(30))
        await asyncio.sleep(0)
        try:
            with pytest.raises(EngineClosedError, match="shutting down"):
                engine.submit(GenerationRequest(prompt="red"))
        finally:
            is_free.set()
            await draining

    with InferenceEngine(ScriptedExecutor(TOKENIZER.encode("one two"))) as engine:
        engines = LocalEngines()
        registry = ModelRegistry(engines, ResponseStore(None))
        registry.add(ModelSpec(ModelSettings("fake"), ["fake"]), engines.watch("fake", engine))
        asyncio.run(drain(registry, engine))
