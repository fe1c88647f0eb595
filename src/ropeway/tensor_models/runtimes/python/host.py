"""The program that a Python instance's process runs."""

import asyncio
import importlib
import json
import logging
import sys
from pathlib import Path
from threading import Thread
from time import monotonic
from types import CoroutineType
from typing import Any

from ropeway.tensor_models.runtimes.python import backend_utils
from ropeway.tensor_models.runtimes.python.backend_utils import InferenceResponse, ReceivedRequest
from ropeway.tensor_models.runtimes.python.frames import Answer, Row
from ropeway.tensor_models.runtimes.python.link import ServerLink

logger = logging.getLogger("ropeway.model")


class Host:
    """Runs the model as the server says. Each step of loading is the method of that name."""

    def __init__(self, link: ServerLink) -> None:
        self._link = link
        self._class: Any = None
        self._model: Any = None
        self._name = ""
        self._loop: asyncio.AbstractEventLoop | None = None

    def serve(self) -> None:
        for kind, *details in self._link.work:
            if kind == "execute":
                self._execute(*details)
            elif kind == "sequence_end":
                self._sequence_end(*details)
            else:
                self._run_step(kind, details)

    def load(self, path: str) -> None:
        file = Path(path)
        self._link.model_dir = str(file.parent)
        # As a module of its version's folder, so that `import x` and `from . import x` both work.
        sys.path[:0] = [str(file.parent), str(file.parent.parent)]
        self._class = importlib.import_module(f"{file.parent.name}.{file.stem}").TritonPythonModel
        if not hasattr(self._class, "execute"):
            raise AttributeError("TritonPythonModel has no `execute` method")

    def complete_config(self, config: dict[str, Any]) -> dict[str, Any] | None:
        if not hasattr(self._class, "auto_complete_config"):
            return None
        completed = self._class.auto_complete_config(backend_utils.ModelConfig(config))
        return dict(json.loads(json.dumps(completed.as_dict())))

    def initialize(self, args: dict[str, str]) -> None:
        self._name = args["model_instance_name"]
        config = json.loads(args["model_config"])
        self._link.decoupled = backend_utils.using_decoupled_model_transaction_policy(config)
        self._model = self._class()
        if hasattr(self._model, "initialize"):
            self._model.initialize(args)

    def finalize(self) -> None:
        if hasattr(self._model, "finalize"):
            self._model.finalize()

    def _run_step(self, name: str, details: list[Any]) -> None:
        try:
            self._link.send("done", getattr(self, name)(*details), None)
        except Exception as error:
            logger.exception("%s failed in %s", name, self._link.model_dir)
            self._link.send("done", None, f"{type(error).__name__}: {error}")

    def _sequence_end(self, sequence_id: int | str, reason: str) -> None:
        try:
            if hasattr(self._model, "on_sequence_end"):
                self._model.on_sequence_end(sequence_id, reason)
        except Exception:
            logger.exception("on_sequence_end failed in '%s'", self._name)

    def _execute(self, rows: list[Row]) -> None:
        requests = [ReceivedRequest(row) for row in rows]
        started_s = monotonic()
        try:
            responses = self._model.execute(requests[:])
            if isinstance(responses, CoroutineType):
                responses = self._await(responses)
            ended_s = monotonic()
            answers = self._answers(requests, responses)
            rescheduled = [request.key for request in requests if request.rescheduled]
        except Exception as error:
            logger.exception("execute failed in '%s'", self._name)
            message = (
                f"Failed to process the request(s) for model instance '{self._name}', "
                f"message: {type(error).__name__}: {error}"
            )
            answers = [(r.key, None, (message, "INTERNAL"), True, None) for r in requests]
            rescheduled, ended_s = [], monotonic()
        self._link.send("executed", answers, rescheduled, (started_s, ended_s))

    def _answers(self, requests: list[ReceivedRequest], responses: object) -> list[Answer]:
        if responses is None:
            responses = [None] * len(requests)
        if not isinstance(responses, list | tuple) or len(responses) != len(requests):
            raise TypeError(
                f"`execute` must return a list of {len(requests)} responses, one for each request"
            )
        answers = []
        for request, response in zip(requests, responses, strict=True):
            if isinstance(response, InferenceResponse):
                answers.append(response._as_answer(request.key, True))
            elif response is not None:
                raise TypeError(f"expected an InferenceResponse, not {type(response).__name__}")
            elif not (request.has_sender or request.rescheduled or self._link.decoupled):
                raise TypeError("`execute` neither returned a response nor took a response sender")
        return answers

    def _await(self, coroutine: Any) -> object:
        # The loop has a thread of its own, so that tasks that the model leaves behind go on.
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            Thread(target=self._loop.run_forever, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def main() -> None:
    fds, log_level, log_files = json.loads(sys.argv[1])
    del sys.argv[1:]
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
        handlers=[logging.StreamHandler(), *map(logging.FileHandler, log_files)],
    )
    logger.setLevel(log_level)
    ServerLink.current = ServerLink(*fds)
    sys.modules["triton_python_backend_utils"] = backend_utils
    Host(ServerLink.current).serve()


if __name__ == "__main__":
    main()
