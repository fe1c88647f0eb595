"""The messages between the server and a model's process: pickled tuples, each led by its kind.

There are two sockets. The process's main thread reads the *work* socket, and everything that it
sends goes there too. A second thread reads the *side* socket, for what must reach a model that is
in the middle of `execute`.

    work, to the process    load, complete_config, initialize, finalize  (each gets `done`)
                            execute [Row], sequence_end
    work, from it           done, executed [Answer] [key], answers [Answer], call, is_ready
    side, to the process    cancelled {key}, reply
"""

import pickle
from typing import Any, TypeAlias

from ropeway.sequences.tensors import Tensors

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
