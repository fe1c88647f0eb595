"""The hand-over of a batch from the event loop to an instance's thread."""

import asyncio
from types import SimpleNamespace

from ropeway.tensor_models.request import Request, Response
from ropeway.tensor_models.runtimes import thread_instance


def test_a_batch_is_under_way_before_the_loop_goes_on(monkeypatch):
    monkeypatch.setattr(thread_instance, "_LONGEST_HANDOVER_S", 30)
    steps = []

    def run(requests, is_under_way):
        steps.append("model")
        is_under_way.set()
        return [Response() for _ in requests], None

    async def main():
        listener = SimpleNamespace(on_executed=lambda index, execution: None)
        instance = thread_instance.ThreadInstance(run, None, listener, 0)
        instance.execute([Request({}) for _ in range(8)])
        steps.append("loop")
        await instance.close()

    asyncio.run(main())
    assert steps == ["model", "loop"]
