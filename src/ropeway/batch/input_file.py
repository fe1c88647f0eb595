"""Reads a batch's requests, a line at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.server.llm.body_size import MAX_BYTES_WITH_IMAGES


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    """As an editor counts: from 1, blank lines included."""
    id: str
    """Its rank among the requests and a hash of its text, so an output line proves its origin."""
    text: str
    is_too_long: bool

    def parse(self, keys: str) -> dict[str, Any]:
        """Its fields. Raises `InvalidRequestError`, which may name the `keys` that it needs."""
        if self.is_too_long:
            raise InvalidRequestError(f"It is longer than {MAX_BYTES_WITH_IMAGES:,} characters.")
        try:
            fields = orjson.loads(self.text)
        except orjson.JSONDecodeError as error:
            problem = f"{error.msg}, at column {error.colno}"
            raise InvalidRequestError(f"It is not one JSON object: {problem}.") from None
        if not isinstance(fields, dict):
            raise InvalidRequestError(f"It must be an object with {keys}.")
        return fields


def count_requests(path: Path) -> int:
    """Raises `RopewayError` for a file that is no batch at all, before a model is loaded for it."""
    lines = read_lines(path)
    if (first := next(lines, None)) is None:
        raise RopewayError(f"{path} holds no request.")
    count, last = 1, first
    for line in lines:
        count, last = count + 1, line
    if first.text.startswith("[") and (last.text.endswith("]") or last.is_too_long):
        raise RopewayError(
            f"{path} is a JSON array, but a batch has one JSON object on each line. "
            "`jq -c '.[]'` converts it."
        )
    return count


def read_lines(path: Path) -> Iterator[Line]:
    """Skips blank lines. Bytes that are not UTF-8 spoil only their own line."""
    rank = 0
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(
            iter(lambda: file.readline(MAX_BYTES_WITH_IMAGES), ""), start=1
        ):
            if number == 1 and "\0" in text:
                raise RopewayError(f"{path} is not UTF-8 text. If it is UTF-16, save it as UTF-8.")
            is_too_long = len(text) == MAX_BYTES_WITH_IMAGES and not text.endswith("\n")
            rest = text
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_BYTES_WITH_IMAGES)
            # Joining files that each have a BOM leaves some at the start of a line.
            if text := text.removeprefix("\ufeff").strip():
                rank += 1
                digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
                yield Line(number, f"batch_req_{rank}_{digest[:16]}", text, is_too_long)
