"""Keeps the engine full from a batch's lines, and gives their results back in order."""

import uuid
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from ropeway.batch.input_file import Line
from ropeway.core.errors import ExecutionError, InvalidRequestError, RopewayError, refusal
from ropeway.core.results import GenerationResult
from ropeway.engine.backend import GenerationHandle
from ropeway.server.errors import status_and_code
from ropeway.server.http.json_io import check_nesting
from ropeway.server.llm.answer import AnswerWriter
from ropeway.server.llm.body_size import check_text
from ropeway.server.llm.openai.errors import error_body
from ropeway.server.llm.routes import GENERATING_PATHS, prepare_exchange
from ropeway.serving.served_model import ServedModel

_Json = dict[str, Any]

# Finished lines wait in memory for a slow one before them. With this many for each running
# request, the engine stays full until that one has run 32 times as long as the others.
_LINES_AHEAD_PER_REQUEST = 32


def run_lines(
    model: ServedModel, lines: Iterable[Line], max_in_flight: int
) -> Generator[_Json, None, None]:
    """The engine's queue must have no timeout, and room for the longest list of prompts."""
    jobs: deque[_Job] = deque()
    running: set[Future[GenerationResult]] = set()
    unread = iter(lines)
    while True:
        running = {future for future in running if not future.done()}
        while jobs and jobs[0].is_done():
            yield jobs.popleft().result()
        has_room = len(running) < 2 * max_in_flight
        has_room &= len(jobs) < _LINES_AHEAD_PER_REQUEST * max_in_flight
        if has_room and (line := next(unread, None)):
            jobs.append(_Job(model, line))
            running.update(handle.future for handle in jobs[-1].handles)
        elif jobs:
            wait(running, return_when=FIRST_COMPLETED)
        else:
            return


class _Job:
    """One line, from its submission to its result."""

    def __init__(self, model: ServedModel, line: Line) -> None:
        self.handles: list[GenerationHandle] = []
        self._backend = model.backend
        self._id = line.id
        self._line_number = line.number
        self._custom_id: object = None
        self._writer: AnswerWriter | None = None
        self._refusal: InvalidRequestError | None = None
        try:
            path, body = self._read(line)
            # The command names the model, so a file written for another one runs as it is.
            fields = body | {"model": None, "stream": False}
            exchange = prepare_exchange(model.for_name(body.get("model")), path, fields)
        except InvalidRequestError as error:
            self._refusal = error
        else:
            self._writer = exchange.writer
            self.handles = [model.backend.submit(request) for request in exchange.requests]

    def is_done(self) -> bool:
        return all(handle.future.done() for handle in self.handles)

    def result(self) -> _Json:
        """Raises an error that is not this line's fault, so that a later run tries it again."""
        if self._refusal:
            return self._failure(self._refusal)
        assert self._writer is not None
        try:
            results = [handle.result() for handle in self.handles]
        except ExecutionError as error:
            if not self._backend.is_alive:
                raise
            return self._failure(error)
        return self._output(200, self._writer.whole(results), None)

    def _read(self, line: Line) -> tuple[str, _Json]:
        request = line.parse("`custom_id`, `url` and `body`")
        if type(request.get("custom_id")) not in (str, int):
            raise refusal("custom_id", "must be a string")
        self._custom_id = request["custom_id"]
        if request.get("method", "POST") not in ("POST", "post"):
            raise refusal("method", "must be POST")
        if request.get("url") not in GENERATING_PATHS:
            raise refusal("url", f"must be one of {', '.join(GENERATING_PATHS)}")
        if not isinstance(body := request.get("body"), dict):
            raise refusal("body", "must be an object")
        check_nesting(body)
        check_text(body, len(line.text))
        return request["url"], body

    def _failure(self, error: RopewayError) -> _Json:
        status, code = status_and_code(error)
        body = error_body(error)
        message = f"Line {self._line_number}: {body['error']['message']}"
        return self._output(
            status, body, {"code": code or body["error"]["type"], "message": message}
        )

    def _output(self, status: int, body: _Json, error: _Json | None) -> _Json:
        response = {"status_code": status, "request_id": uuid.uuid4().hex, "body": body}
        return {"id": self._id, "custom_id": self._custom_id, "response": response, "error": error}
