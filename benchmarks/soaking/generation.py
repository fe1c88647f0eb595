"""Clients of the language model: patient ones, ones that leave, and ones that read slowly."""

import asyncio
import re
import socket
from random import Random
from typing import Any

import aiohttp

from .record import Ledger

_PRIORITIES = {"critical": 2, "high": 6, "normal": 62, "background": 30}
_MANNERS = {"stream": 60, "whole": 16, "slow": 8, "leave early": 8, "leave midway": 8}
_PATHS = {"/v1/completions": 60, "/v1/chat/completions": 25, "/v1/messages": 15}
_WORDS = "the a rope cabin valley snow tower wheel slope ticket wind peak cloud lake pine".split()  # noqa: SIM905
_SHARED_OPENING = " ".join(_WORDS * 3)
_PROBE = {"prompt": "The cable car climbs", "max_tokens": 16, "priority": "critical"}
_REFUSALS = {"The queue is full": "rejected", "found no room to run": "timed_out"}
_TOKEN_COUNT = re.compile(rb'"(?:completion|output)_tokens":(\d+)')


def small_buffer_socket(address: Any) -> socket.socket:
    """The kernel would otherwise read a whole answer on a slow reader's behalf."""
    opened = socket.socket(*address[:3])
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    return opened


class GenerationClients:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        slow_session: aiohttp.ClientSession,
        keys: list[str],
        ledger: Ledger,
    ) -> None:
        self._session, self._slow_session = session, slow_session
        self._keys = keys
        self._ledger = ledger

    async def visit(self, random: Random, *, is_calm: bool = False) -> None:
        """One request. A calm one is of normal priority, so that it preempts no other."""
        manner, path = _draw(random, _MANNERS), _draw(random, _PATHS)
        # Output is half of the prompt, so that every stretch of time has the same mix of work.
        word_count = random.randint(32, 192)
        text = " ".join(random.choices(_WORDS, k=word_count))
        if random.random() < 0.3:
            text = f"{_SHARED_OPENING} {text}"
        body: dict[str, Any] = {
            "priority": "normal" if is_calm else _draw(random, _PRIORITIES),
            "max_tokens": word_count // 2,
            "ignore_eos": True,
            "stream": manner != "whole",
        }
        if path == "/v1/completions":
            body |= {"prompt": text, "logprobs": 5 if manner == "slow" else None}
        else:
            body |= {"messages": [{"role": "user", "content": text}]}
        if body["stream"] and path != "/v1/messages":
            body |= {"stream_options": {"include_usage": True}}
        self._ledger.generation["sent"] += 1
        try:
            async with asyncio.timeout(random.uniform(0.5, 4) if manner == "leave early" else None):
                ending = await self._exchange(path, body, manner, random)
        except TimeoutError:
            if manner != "leave early":
                raise
            ending = "left"
        self._ledger.generation[ending] += 1

    async def probe(self) -> None:
        """The same greedy request each time, whose answer no load may change."""
        self._ledger.generation["sent"] += 1
        body = _PROBE | {"temperature": 0, "ignore_eos": True}
        headers = {"x-api-key": self._keys[0]}
        async with self._session.post("/v1/completions", json=body, headers=headers) as response:
            ending = self._ending(response, await response.read(), body)
            if ending == "answered":
                self._ledger.probe_texts[(await response.json())["choices"][0]["text"]] += 1
        self._ledger.generation[ending] += 1

    async def _exchange(self, path: str, body: dict[str, Any], manner: str, random: Random) -> str:
        session = self._slow_session if manner == "slow" else self._session
        headers = {"authorization": f"Bearer {random.choice(self._keys)}"}
        async with session.post(path, json=body, headers=headers) as response:
            content = b""
            if response.status == 200 and manner == "slow":
                await asyncio.sleep(random.uniform(2, 8))
            while piece := await response.content.readany():
                content += piece
                if manner == "leave midway" and content.count(b"data:") > body["max_tokens"] / 2:
                    response.close()
                    return "left"
            return self._ending(response, content, body)

    def _ending(self, response: aiohttp.ClientResponse, content: bytes, body: Any) -> str:
        for phrase, ending in _REFUSALS.items():
            if phrase.encode() in content and response.status in (200, 429, 503):
                return ending
        counts = _TOKEN_COUNT.findall(content)
        if response.status != 200 or not counts or int(counts[-1]) != body["max_tokens"]:
            raise ValueError(f"{response.url.path} gave {response.status}: {content[-160:]!r}")
        self._ledger.tokens_by_id[response.headers["x-request-id"]] = body["max_tokens"]
        return "answered"


def _draw(random: Random, weights: dict[str, int]) -> str:
    return random.choices(list(weights), list(weights.values()))[0]
