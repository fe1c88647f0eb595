"""A model process's connection to the server."""

import os
import socket
from collections.abc import Iterator
from itertools import count
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, ClassVar

from ropeway.tensor_models.runtimes.python.frames import Answer, FrameReader, frame

_READ_BYTES = 1 << 16


def _messages(fd: int) -> Iterator[tuple[Any, ...]]:
    connection, reader = socket.socket(fileno=fd), FrameReader()
    while data := connection.recv(_READ_BYTES):
        yield from reader.feed(data)


class TritonModelException(Exception):  # noqa: N818
    def message(self) -> str:
        return str(self)


class ServerLink:
    """The connection to the server. Any of the model's threads may send and ask."""

    current: ClassVar["ServerLink"]
    """Set before the model is imported. Triton's functions leave no way to pass it in."""

    def __init__(self, work_fd: int, side_fd: int, results_fd: int) -> None:
        self.work = _messages(work_fd)
        self._results = socket.socket(fileno=results_fd)
        self._send_lock = Lock()
        self._question_numbers = count()
        self._replies: dict[int, SimpleQueue[Answer]] = {}
        self.cancelled_keys: set[int] = set()
        self.model_dir = ""
        self.decoupled = False
        Thread(target=self._read_side, args=(side_fd,), name="ropeway-link", daemon=True).start()

    def send(self, *message: object) -> None:
        data = frame(*message)
        with self._send_lock:
            self._results.sendall(data)

    def ask(self, kind: str, *details: object) -> Iterator[Answer]:
        """Send a question now, and return its replies, up to the final one."""
        number = next(self._question_numbers)
        replies = self._replies[number] = SimpleQueue()
        self.send(kind, number, *details)
        return _until_final(replies)

    def _read_side(self, fd: int) -> None:
        try:
            for kind, content in _messages(fd):
                if kind == "cancelled":
                    self.cancelled_keys = content
                else:
                    number, _, _, final, _ = content
                    (self._replies.pop(number) if final else self._replies[number]).put(content)
        finally:
            os._exit(1)  # The server is gone, and the model may never return from `execute`.


def _until_final(replies: SimpleQueue[Answer]) -> Iterator[Answer]:
    final = False
    while not final:
        answer = replies.get()
        final = answer[3]
        yield answer
