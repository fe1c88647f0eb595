import socket
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import anthropic
import httpx
import openai
import orjson
import pytest

from ropeway.engine.engine import InferenceEngine
from tests.support.fake_executor import TOKENIZER, ScriptedExecutor
from tests.support.http_server import serving
from tests.support.services import service_of


@dataclass
class Server:
    """A real server and engine over a model without a neural network."""

    engine: InferenceEngine
    http: httpx.Client
    client: openai.OpenAI

    @cached_property
    def anthropic(self):
        url = str(self.http.base_url)
        return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, timeout=30)

    def with_key(self, key):
        return replace(self, client=self.client.with_options(api_key=key))

    @contextmanager
    def submissions(self):
        """Yields a list that fills with the requests that reach the engine."""
        submitted, submit = [], self.engine.backend.submit
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.engine.backend, "submit", lambda r: submitted.append(r) or submit(r))
            yield submitted

    def connect(self):
        return socket.create_connection((self.http.base_url.host, self.http.base_url.port), 30)

    def complete(self, prompt="red green", **fields):
        return self.client.completions.create(model="fake", prompt=prompt, **fields)

    def chat(self, content="hello", **fields):
        fields.setdefault("messages", [{"role": "user", "content": content}])
        return self.client.chat.completions.create(model="fake", **fields)

    def send_without_reading(self, **fields):
        """Returns the open socket of a completion request."""
        body = orjson.dumps({"prompt": "red green", **fields})
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        connection.settimeout(30)
        connection.connect((self.http.base_url.host, self.http.base_url.port))
        head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
        connection.sendall(head % len(body) + body)
        return connection


def _starter():
    with ExitStack() as stack:

        def start(
            executor,
            model_name=None,
            template_arguments=None,
            *,
            access=None,
            state_directory=None,
            **settings,
        ):
            if isinstance(executor, str):
                executor = ScriptedExecutor(TOKENIZER.encode(executor))
            engine = InferenceEngine(executor, **settings)
            names = [model_name, "fake"] if model_name else ["fake", "org/alias"]
            service = service_of(engine, names, template_arguments, state_directory=state_directory)
            url = stack.enter_context(serving(service, **access or {}))
            http = stack.enter_context(httpx.Client(base_url=url, timeout=30))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=30)
            return Server(engine, http, stack.enter_context(client))

        yield start


start_server = pytest.fixture(_starter, name="start_server")
start_shared_server = pytest.fixture(_starter, scope="module", name="start_shared_server")


@pytest.fixture(scope="module")
def server(start_shared_server):
    """Answers "one two three four" to everything, in a context of 128 tokens."""
    script = TOKENIZER.encode("one two three four")
    return start_shared_server(ScriptedExecutor(script, max_model_len=128))
