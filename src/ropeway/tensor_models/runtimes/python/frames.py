"""The messages between the server and a model's process: pickled tuples, each led by its kind.

There are three sockets, each used in one direction only: a thread that waits to read is woken for
nothing whenever its peer reads from the same socket.

    work, read by the process's main thread
        load, complete_config, initialize, finalize (each gets `done`), execute, sequence_end
    side, read by a second thread, to reach a model that is in the middle of `execute`
        cancelled, reply
    results, read by the server
        done, executed, answers, call, is_ready, declare_metric, update_metric, read_metric
"""

import pickle
from typing import Any, TypeAlias

from ropeway.tensor_models.tensors import Tensors

Row: TypeAlias = tuple[int, Tensors, tuple[str, ...], str, int | str, int, int, dict[str, Any]]
"""Key, inputs, output names, request id, sequence id, flags, timeout and parameters."""

Answer: TypeAlias = tuple[int, Tensors | None, tuple[str, str] | None, bool, dict[str, Any] | None]
"""Key, outputs, (error message, code), whether it is final, and parameters."""

START_FLAG = 1
END_FLAG = 2
_HEADER_BYTES = 8


def frame(*message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(data).to_bytes(_HEADER_BYTES, "little") + data


class FrameReader:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Any, ...]]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER_BYTES:
            end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")
            if len(buffer) < end:
                break
            messages.append(pickle.loads(buffer[_HEADER_BYTES:end]))
            del buffer[:end]
        return messages
