"""A batch's results. They are in the input's order, so the file is also the record of progress."""

import fcntl
import itertools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from ropeway.batch.input_file import Line
from ropeway.core.errors import RopewayError


class OutputFile:
    """`file` is open for reading and appending. Only one process at a time can hold it."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file = file
        self._path = path
        self.line_count = 0
        self.error_count = 0
        self.first_error_message: str | None = None
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RopewayError(f"Another `ropeway batch` is writing to {path}.") from None

    def resume(
        self, lines: Iterator[Line], model: str, adapters: Collection[str] = ()
    ) -> Iterator[Line]:
        """Returns the lines that have no result yet, and drops a result that was cut short.

        Raises `RopewayError`, and changes nothing, if the file holds anything else, or the
        answers of another model.
        """
        self._file.seek(0)
        whole_bytes = 0
        for saved in self._file:
            line = next(lines, None)
            opening = line and orjson.dumps({"id": line.id}).removesuffix(b"}")
            if not (line and opening and opening.startswith(saved[: len(opening)])):
                raise self._foreign_line()
            if not saved.endswith(b"\n"):
                self._file.truncate(whole_bytes)
                return itertools.chain([line], lines)
            try:
                result = orjson.loads(saved)
                answered_by = None if result["error"] else result["response"]["body"]["model"]
            except (orjson.JSONDecodeError, KeyError, TypeError):
                raise self._foreign_line() from None
            if answered_by and not (answered_by in adapters or _is_same_model(answered_by, model)):
                raise RopewayError(
                    f"Line {self.line_count + 1} of {self._path} was answered by {answered_by}, "
                    f"not {model}. Resume with that model, or name another output file."
                )
            self._count(result)
            whole_bytes += len(saved)
        return lines

    def append(self, result: dict[str, Any]) -> None:
        """`id` must be the result's first key."""
        self._file.write(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
        self._file.flush()
        self._count(result)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def _count(self, result: dict[str, Any]) -> None:
        self.line_count += 1
        if error := result["error"]:
            self.error_count += 1
            self.first_error_message = self.first_error_message or error["message"]

    def _foreign_line(self) -> RopewayError:
        number = self.line_count + 1
        advice = "Delete it and all that follows to run those again, or name another output file."
        if number == 1:  # It may be the requests themselves, which nobody should be told to delete.
            advice = "Name another output file."
        return RopewayError(
            f"Line {number} of {self._path} is not the result of the input's request {number}. "
            + advice
        )


def _is_same_model(name: str, other: str) -> bool:
    """A folder has many spellings."""
    return name == other or os.path.realpath(name) == os.path.realpath(other)
