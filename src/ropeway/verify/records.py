"""Reads recorded requests with their answers: from a batch's two files, or from one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ropeway.batch.input_file import Line, count_requests, read_lines
from ropeway.core.errors import InvalidRequestError, RopewayError
from ropeway.server.http.json_io import check_nesting
from ropeway.server.llm.routes import GENERATING_PATHS

Json = dict[str, Any]
_KEYS = "`url` and `body`, `response`, or all three"


@dataclass(frozen=True, slots=True)
class Record:
    """A request's path and body, and its answer's body, which is None if it failed."""

    url: str
    request: Json
    answer: Json | None


class RecordFiles:
    """The answers' lines, each with its request. Raises `RopewayError` for a file that has none."""

    def __init__(self, requests: Path, answers: Path | None) -> None:
        self._path = answers or requests
        self._is_one_file = answers is None
        self.request_count = count_requests(requests)
        self.answer_count = count_requests(answers) if answers else self.request_count
        self._by_id: dict[str, Line] = {}
        self._by_custom_id: dict[str, list[Line]] = {}
        for line in read_lines(requests) if answers else ():
            self._by_id[line.id] = line
            self._by_custom_id.setdefault(custom_id_of(line), []).append(line)
        keys = ["response"] if answers else ["body", "response"]
        if not any(_leniently(line).keys() >= {*keys} for line in self.lines()):
            raise RopewayError(
                f"No line of {self._path} has a `{'` and a `'.join(keys)}`. "
                "Name a batch's input and then its output, "
                "or one file whose lines each have `url`, `body` and `response`."
            )

    def lines(self) -> Iterator[Line]:
        return read_lines(self._path)

    def record_of(self, line: Line) -> Record:
        """Raises `InvalidRequestError`."""
        fields = line.parse(_KEYS)
        response = fields.get("response")
        if fields.get("error") or (isinstance(response, dict) and response.get("error")):
            return Record("", {}, None)
        answer = response.get("body", response) if isinstance(response, dict) else None
        if not isinstance(answer, dict):
            raise InvalidRequestError("Its `response` must be an object: a whole answer.")
        if answer.get("error"):
            return Record("", {}, None)
        request = fields if self._is_one_file else self._request_of(line, fields).parse(_KEYS)
        if request.get("url") not in GENERATING_PATHS:
            raise InvalidRequestError(f"Its `url` must be one of {', '.join(GENERATING_PATHS)}.")
        if not isinstance(request.get("body"), dict):
            raise InvalidRequestError("Its request's `body` must be an object.")
        check_nesting(request["body"])
        check_nesting(answer)
        return Record(request["url"], request["body"], answer)

    def _request_of(self, line: Line, fields: Json) -> Line:
        """A result's `id` is its request's, unless the input has been edited or sorted since."""
        request = self._by_id.get(str(fields.get("id")))
        # Unless both ids agree, an answer could be passed off as another request's.
        if request and custom_id_of(request) == custom_id_of(line):
            return request
        requests = self._by_custom_id.get(custom_id_of(line), [])
        if len(requests) != 1:
            raise InvalidRequestError(f"{len(requests) or 'No'} requests have its `custom_id`.")
        return requests[0]


def custom_id_of(line: Line) -> str:
    """Empty if it has none."""
    custom_id = _leniently(line).get("custom_id")
    return str(custom_id) if isinstance(custom_id, str | int) else ""


def _leniently(line: Line) -> Json:
    try:
        return line.parse(_KEYS)
    except InvalidRequestError:
        return {}
