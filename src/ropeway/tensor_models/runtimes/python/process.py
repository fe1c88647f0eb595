"""The server's end of one model process."""

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

from ropeway.compute.cpu.machine import default_thread_count
from ropeway.core.errors import ModelLoadError
from ropeway.tensor_models.runtimes.python.frames import FrameReader, frame

_FINALIZE_TIMEOUT_S = 5.0
_OnQuestion = Callable[["ModelProcess", tuple[Any, ...]], None]


class ModelProcess(asyncio.Protocol):
    """A Python model's process, made by `start`. Once it has ended, `exited` says how."""

    _work: asyncio.WriteTransport
    _side: asyncio.WriteTransport
    _on_result: Callable[[tuple[Any, ...]], None]

    def __init__(
        self, file: Path, child: subprocess.Popen[bytes], on_question: _OnQuestion
    ) -> None:
        self._file = file
        self._child = child
        self._loop = asyncio.get_running_loop()
        self._reader = FrameReader()
        self._step: asyncio.Future[tuple[Any, ...]] = self._loop.create_future()
        self._exit_code: asyncio.Future[int] = self._loop.create_future()
        self._on_question = on_question
        self.exited: asyncio.Future[str] = self._loop.create_future()

    @classmethod
    async def start(
        cls, command: Sequence[str], file: Path, on_question: _OnQuestion
    ) -> "ModelProcess":
        """Start a process, and import the model's file in it."""
        loop = asyncio.get_running_loop()
        (work, side, results), theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        with theirs[0], theirs[1], theirs[2]:
            fds = [end.fileno() for end in theirs]
            level = logging.getLogger("ropeway").getEffectiveLevel()
            handlers = logging.getLogger().handlers
            log_files = [h.baseFilename for h in handlers if type(h) is logging.FileHandler]
            child = subprocess.Popen(
                [*command, json.dumps([fds, level, log_files])],
                stdin=subprocess.DEVNULL,
                # NumPy's BLAS and PyTorch would count the host's cores, whatever the quota.
                env={"OMP_NUM_THREADS": str(default_thread_count()), **os.environ},
                pass_fds=fds,
                process_group=0,  # Ctrl-C is for the server, which then calls `finalize`.
            )
        process = cls(file, child, on_question)
        Thread(target=process._watch, args=(results.dup(),), daemon=True).start()
        try:
            await loop.create_unix_connection(lambda: process, sock=results)
            process._work, _ = await loop.create_unix_connection(asyncio.Protocol, sock=work)
            process._side, _ = await loop.create_unix_connection(asyncio.Protocol, sock=side)
            await process.run_step("load", str(file))
        except BaseException:
            process.kill()
            raise
        return process

    def send(self, *message: object) -> None:
        if not self._work.is_closing():
            self._work.write(frame(*message))

    def send_aside(self, *message: object) -> None:
        if not self._side.is_closing():
            self._side.write(frame(*message))

    async def run_step(self, name: str, *details: object) -> Any:
        """Run a step of loading or unloading, and return its result."""
        step = self._step = self._loop.create_future()
        self.send(name, *details)
        await asyncio.wait([step, self.exited], return_when=asyncio.FIRST_COMPLETED)
        result, error = step.result() if step.done() else (None, self.exited.result())
        if error is not None:
            raise ModelLoadError(f"{self._file}: {name} failed: {error}")
        return result

    async def initialize(
        self, args: dict[str, str], on_result: Callable[[tuple[Any, ...]], None]
    ) -> None:
        """Make the model, which can then execute. The process ends if that fails."""
        self._on_result = on_result
        try:
            await self.run_step("initialize", args)
        except BaseException:
            self.kill()
            raise

    async def stop(self) -> None:
        with suppress(ModelLoadError, TimeoutError):  # The process has logged the cause.
            await asyncio.wait_for(self.run_step("finalize"), _FINALIZE_TIMEOUT_S)
        self.kill()
        await self.exited

    def kill(self) -> None:
        self._child.kill()

    def data_received(self, data: bytes) -> None:
        for message in self._reader.feed(data):
            if message[0] == "done":
                self._step.set_result(message[1:])
            elif message[0] in ("executed", "answers"):
                self._on_result(message)
            else:
                self._on_question(self, message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()
        self._exit_code.add_done_callback(self._report_exit)

    def _watch(self, results: socket.socket) -> None:
        code = self._child.wait()
        # A process that the model forked may hold the socket open, so its end would never be read.
        with results, suppress(OSError):
            results.shutdown(socket.SHUT_RD)
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._exit_code.set_result, code)

    def _report_exit(self, exit_code: asyncio.Future[int]) -> None:
        code = exit_code.result()
        how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
        self._work.close()
        self._side.close()
        self.exited.set_result(f"the model's process died ({how})")
