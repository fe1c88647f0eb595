"""A child process that calls functions, and ends when its input closes.

A `ProcessPoolExecutor` would import the main module again, outlive a server that is killed, and
stay broken after one death.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ropeway.core.errors import ExecutionError

_Result = TypeVar("_Result")


class WorkerProcess:
    """A child process, started on demand, for one calling thread at a time."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., _Result], arguments: tuple[Any, ...]) -> _Result:
        if self._child is None or self._child.poll() is not None:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the server, which still has to drain.
            )
            weakref.finalize(self, _stop, self._child)
        child = self._child
        assert child.stdin is not None
        assert child.stdout is not None
        result: _Result
        try:
            pickle.dump((function, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            result, error = pickle.load(child.stdout)
        except Exception:  # Whatever it was, the next call must not read the rest of this one.
            _stop(child)
            raise ExecutionError(
                f"The process that converts large JSON ended with status {child.returncode}. "
                "It may have run out of memory."
            ) from None
        if error:
            raise error
        return result


def _stop(child: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()
    child.wait()


def _answer_one() -> None:
    function, arguments = pickle.load(sys.stdin.buffer)
    outcome: tuple[object, Exception | None]
    try:
        outcome = function(*arguments), None
    except Exception as error:
        outcome = None, error
    pickle.dump(outcome, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    with suppress(EOFError, BrokenPipeError):
        while True:
            _answer_one()
