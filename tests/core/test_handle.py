import asyncio
from unittest.mock import patch

import pytest

from ropeway import BackpressureError, ExecutionError, RequestAbortedError, RequestHandle
from ropeway.core.channel import Channel, Outbox


def open_handle(outbox):
    channel = Channel(outbox)

    def abort():
        channel.end(RequestAbortedError())
        outbox.take().deliver()

    return channel, RequestHandle("id", channel, abort)


async def read_all(handle):
    return [chunk async for chunk in handle]


def test_chunks_written_before_an_error_are_read_before_it():
    channel, handle = open_handle(outbox := Outbox())
    channel.put("a")
    channel.end(ExecutionError("broken"))
    outbox.take().deliver()
    assert next(handle) == "a"
    with pytest.raises(ExecutionError, match="broken"):
        next(handle)


def test_cancelling_the_future_aborts():
    channel, handle = open_handle(Outbox())
    assert handle.future.cancel()
    assert channel.ended
    with pytest.raises(RequestAbortedError):
        list(handle)


@pytest.mark.parametrize("chunks", ["", "a"], ids=["awaiting a chunk", "in the loop's body"])
@pytest.mark.parametrize("by_timeout", [False, True])
def test_cancelling_a_task_in_async_for_aborts(chunks, by_timeout):
    channel, handle = open_handle(Outbox())
    channel.chunks.extend(chunks)

    async def relay():
        async with asyncio.timeout(0 if by_timeout else None):
            async for _ in handle:
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(relay())
        await asyncio.sleep(0)
        if not by_timeout:
            task.cancel()
        await asyncio.wait([task])
        assert isinstance(handle.future.exception(0), RequestAbortedError)

    asyncio.run(main())


def test_a_request_outlives_a_break_and_a_poll_that_times_out():
    channel, handle = open_handle(outbox := Outbox())

    async def main():
        channel.put("a")
        async for _ in handle:
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(handle), 0.001)
        channel.put("b")
        channel.end("done")
        outbox.take().deliver()
        assert await read_all(handle) == ["b"]

    asyncio.run(main())


def test_an_event_loop_is_woken_once_for_all_its_readers():
    async def main():
        outbox = Outbox()
        channels, handles = zip(*(open_handle(outbox) for _ in range(16)), strict=True)
        readers = asyncio.gather(*map(read_all, handles))
        await asyncio.sleep(0)
        for channel in channels:
            channel.put("a")
            channel.put("b")
            channel.end("done")
        loop = asyncio.get_running_loop()
        with patch.object(loop, "call_soon_threadsafe", wraps=loop.call_soon_threadsafe) as wake:
            outbox.take().deliver()
        assert wake.call_count == 1
        assert await readers == [["a", "b"]] * 16

    asyncio.run(main())


def test_wait_admitted_returns_on_admission_and_raises_on_refusal():
    async def main():
        outbox = Outbox()
        (admitted, first), (refused, second) = open_handle(outbox), open_handle(outbox)
        waits = [asyncio.create_task(handle.wait_admitted()) for handle in (first, second)]
        await asyncio.sleep(0)
        assert not any(wait.done() for wait in waits)
        admitted.admit()
        refused.end(BackpressureError())
        outbox.take().deliver()
        await waits[0]
        with pytest.raises(BackpressureError):
            await waits[1]

    asyncio.run(main())


def test_a_reader_whose_loop_has_closed_harms_nobody():
    channel, handle = open_handle(outbox := Outbox())

    async def give_up():
        reader = asyncio.create_task(handle.wait_admitted())
        await asyncio.sleep(0)
        reader.cancel()

    asyncio.run(give_up())
    assert channel.waiters
    channel.end("done")
    outbox.take().deliver()
    assert handle.result() == "done"
