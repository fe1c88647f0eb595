from contextlib import ExitStack
from dataclasses import dataclass
from threading import Semaphore

import httpx
import pytest

from ropeway.engine.engine import InferenceEngine
from ropeway.server.access import ApiKeys
from ropeway.tensor_models.settings import RepositorySettings
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.http_server import serving, wait_until
from tests.support.services import service_of


class Turnstile:
    """Once it is closed, the model takes a step only when it is let through."""

    def __init__(self):
        self._permits = Semaphore(0)
        self._is_open = True
        self._arrivals = 0

    def __call__(self, batch):
        self._arrivals += 1
        if not self._is_open:
            self._permits.acquire()

    def close(self):
        self._is_open = False

    def open(self):
        self._is_open = True
        self._permits.release()

    def until_next_step(self, action):
        before = self._arrivals
        result = action()
        wait_until(lambda: self._arrivals > before)
        return result

    def step(self):
        self.until_next_step(self._permits.release)


@dataclass
class Server:
    url: str
    http: httpx.Client
    engine: InferenceEngine | None
    turnstile: Turnstile
    stop: object


@pytest.fixture
def start_server():
    """Its model answers every prompt with `script`. Without one, there is no language model."""
    with ExitStack() as stack:

        def start(script=None, *, name="fake", repository=None, keys=(), tokenizer=None, **options):
            engine, turnstile = None, Turnstile()
            if script:
                tokenizer = tokenizer or TOKENIZER
                executor = ScriptedExecutor(tokenizer.encode(script), tokenizer)
                executor.before_step = turnstile
                engine = InferenceEngine(executor, **options)
            settings = RepositorySettings([repository] if repository else [], exit_timeout_s=0)
            service = service_of(engine, [name], repository=settings)
            running = stack.enter_context(ExitStack())
            url = running.enter_context(serving(service, keys=ApiKeys(keys)))
            running.callback(turnstile.open)
            headers = {"x-api-key": keys[0]} if keys else {}
            http = running.enter_context(httpx.Client(base_url=url, headers=headers, timeout=30))
            return Server(url, http, engine, turnstile, running.close)

        yield start
