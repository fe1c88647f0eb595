"""`--api-key-file`: read at the start, and again whenever it changes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from ropeway.server.access import ApiKeys

logger = logging.getLogger(__name__)

POLL_S = 0.5


def parse_key_file(text: str, path: Path) -> list[str]:
    """The entries. Raises `ValueError` if there are none, or one is not valid."""
    lines = map(str.strip, text.splitlines())
    if not (entries := [line for line in lines if line and not line.startswith("#")]):
        raise ValueError(f"{path} holds no API key.")
    try:
        ApiKeys(entries)
    except ValueError as error:
        raise ValueError(f"In {path}, read as UTF-8: {error}") from None
    for number, entry in enumerate(entries, start=1):
        if "," in entry:
            logger.warning("API key %d of %s includes a comma: each line is one key", number, path)
    return entries


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace")


class KeyFileWatcher:
    """Gives `keys` what their file holds, once two polls in a row have found it the same.

    It compares contents, found by the path each time, so it follows a rename or a swapped symlink.
    A file that can't be used leaves the keys as they were.
    """

    def __init__(self, keys: ApiKeys, path: Path) -> None:
        self._keys = keys
        self._path = path
        self._seen: str | None = None
        self._judged: tuple[str | None] | None = None
        self._entries: list[str] = []

    async def poll(self) -> None:
        problem = text = None
        try:
            text = await asyncio.to_thread(read_text, self._path)
        except OSError as error:
            problem = f"Cannot read {self._path}: {error.strerror}."
        is_settled, self._seen = text == self._seen, text
        if not is_settled or (self._judged and self._judged[0] == text):
            return
        self._judged = (text,)
        try:
            if text is not None:
                self._take(text)
        except ValueError as error:
            problem = str(error)
        if problem:
            logger.warning("%s The API keys stay as they were", problem)

    def _take(self, text: str) -> None:
        entries = parse_key_file(text, self._path)
        last = entries[-1]
        # The start of a key would be an easier key, and one without its class a stronger one.
        is_cut = last not in self._entries and any(e.startswith(last) for e in self._entries)
        if is_cut and text.endswith(last):
            raise ValueError(f"{self._path} seems cut short. If it is whole, end its last line.")
        if self._keys.replace_saved(entries):
            logger.info("Read %s again. API keys: %d", self._path, len(self._keys.callers))
        self._entries = entries


@asynccontextmanager
async def following_key_file(keys: ApiKeys | None) -> AsyncIterator[None]:
    async def follow() -> None:
        if keys and keys.file:
            watcher = KeyFileWatcher(keys, keys.file)
            while True:
                await watcher.poll()
                await asyncio.sleep(POLL_S)

    task = asyncio.create_task(follow())
    try:
        yield
    finally:
        task.cancel()
