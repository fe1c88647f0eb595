"""Times streamed completions from any OpenAI-compatible server."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import orjson

from ropeway.bench.workloads import BenchError, Timeline

# A long prompt on a slow server is silent for minutes; only connecting should be quick.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=900)
_MAX_QUOTED_CHARS = 300


class OpenAITarget:
    """One model on one server. Get it from `connect`."""

    def __init__(self, session: aiohttp.ClientSession, api_url: str, model: str) -> None:
        self._session = session
        self._url = f"{api_url}/completions"
        self.model = model

    async def complete(
        self, prompt: list[int], output_tokens: int, started: asyncio.Event
    ) -> Timeline:
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        reads: list[tuple[float, bytes]] = []
        sent_at = time.perf_counter()
        async with _call(self._session, "POST", self._url, body) as response:
            # The client may share its cores with the server, so parsing waits for the end.
            while data := await response.content.readany():
                reads.append((time.perf_counter(), data))
                started.set()
        return Timeline(sent_at, _checked_arrivals(reads, len(prompt), output_tokens))


@asynccontextmanager
async def connect(
    url: str, model: str | None = None, api_key: str | None = None
) -> AsyncIterator[OpenAITarget]:
    """Reach the server at `url`, with or without `/v1`. `model` defaults to its first."""
    api_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with _session(url, api_key) as session:
        yield OpenAITarget(session, api_url, model or await _first_model(session, api_url))


async def get(url: str, api_key: str | None) -> bytes:
    async with _session(url, api_key) as session, _call(session, "GET", url) as response:
        return await response.read()


def _session(url: str, api_key: str | None) -> aiohttp.ClientSession:
    if not url.startswith(("http://", "https://")):
        raise BenchError(f"The URL must start with http:// or https://, but is {url!r}.")
    return aiohttp.ClientSession(
        # Servers drop kept connections at times of their own choosing, which would fail a run.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=_TIMEOUT,
    )


async def _first_model(session: aiohttp.ClientSession, api_url: str) -> str:
    url = f"{api_url}/models"
    async with _call(session, "GET", url) as response:
        body = await response.read()
    try:
        return str(orjson.loads(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"{url} lists no model: {_quote(body)}") from None


@asynccontextmanager
async def _call(
    session: aiohttp.ClientSession, method: str, url: str, body: object = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with session.request(method, url, json=body) as response:
            if response.status != 200:
                reason = _quote(await response.read())
                raise BenchError(f"{url} answered HTTP {response.status}: {reason}")
            yield response
    except aiohttp.InvalidURL as error:
        raise BenchError(f"{url} is not a valid URL.") from error
    except aiohttp.ClientConnectorError as error:
        raise BenchError(f"Cannot connect to {url}. Is the server running? ({error})") from error
    except aiohttp.ClientError as error:
        raise BenchError(
            f"The request to {url} broke off: {_quote(str(error).encode())}"
        ) from error


def _events(reads: list[tuple[float, bytes]]) -> Iterator[tuple[float, dict[str, Any]]]:
    """Each server-sent event, with the time of the read that completed it."""
    unfinished = b""
    for read_at, data in reads:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            name, _, value = line.partition(b":")
            if name != b"data" or value.strip() == b"[DONE]":
                continue
            try:
                yield read_at, dict(orjson.loads(value))
            except (ValueError, TypeError):
                raise BenchError(f"The stream holds a malformed event: {_quote(value)}") from None


def _checked_arrivals(
    reads: list[tuple[float, bytes]], prompt_tokens: int, output_tokens: int
) -> list[float]:
    """When output came, provided that the server's usage shows exactly the work asked for."""
    arrivals = []
    usage = None
    for read_at, event in _events(reads):
        if event.get("error"):
            raise BenchError(
                f"The stream ended in an error: {_quote(orjson.dumps(event['error']))}"
            )
        if event.get("choices"):
            arrivals.append(read_at)
        usage = event.get("usage") or usage
    if not arrivals or usage is None:
        raise BenchError("The server streamed no output or no usage, so its work is unknown.")
    read, written = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if (read, written) != (prompt_tokens, output_tokens):
        raise BenchError(
            f"Asked for {prompt_tokens} tokens in and {output_tokens} out, but the server counted "
            f"{read} and {written}. It must honour ignore_eos and have room for them all."
        )
    return arrivals


def _quote(body: bytes) -> str:
    return " ".join(body.decode(errors="replace").split())[:_MAX_QUOTED_CHARS]
