"""Which replica a generation goes to. It owns no clock, socket or thread."""

from array import array
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from ropeway.core.request import GenerationRequest

BLOCK_TOKENS = 32
MAX_KEYS = 200_000
# A few more rows cost a step little, and much less than a long prompt that is read again.
LOAD_SLACK = 4

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Placement:
    """Remembers what it sent where. A wrong guess about a cache costs time, and nothing else."""

    def __init__(self, max_in_flight: int) -> None:
        self._max_in_flight = max_in_flight
        self._owners = OrderedDict[int, str]()
        self._earlier_keys = OrderedDict[str, str]()
        self._holders: dict[int, set[str]] = {}
        self._blocks: dict[str, OrderedDict[int, None]] = {}
        """Of each replica, in the order in which its pool will evict them."""
        self._block_limits: dict[str, int] = {}
        self._last_turns: dict[str, int] = {}
        self._turn = 0

    def add_replica(self, replica: str, cache_tokens: int) -> None:
        self._blocks[replica] = OrderedDict()
        self._block_limits[replica] = cache_tokens // BLOCK_TOKENS
        self._last_turns[replica] = 0

    def resize_cache(self, replica: str, cache_tokens: int) -> None:
        """It changes as the replica loads and unloads models."""
        self._block_limits[replica] = cache_tokens // BLOCK_TOKENS

    def remove_replica(self, replica: str) -> None:
        for block in self._blocks.pop(replica):
            self._forget(block, replica)
        del self._block_limits[replica], self._last_turns[replica]

    def chain(self, key: str, earlier_key: str) -> None:
        """The request that has `key` will continue the one that had `earlier_key`."""
        remember(self._earlier_keys, key, earlier_key, MAX_KEYS)

    def owner(self, key: str | None, salt: str | None) -> str | None:
        return None if key is None else self._owners.get(_digest(key, salt))

    def choose(self, request: GenerationRequest, loads: Mapping[str, int], model: str = "") -> str:
        """One of the replicas in `loads`, which counts the open requests of each."""
        key, salt = request.prompt_cache_key, request.cache_salt
        blocks = _blocks_of(request.prompt_token_ids or (), request, model)
        replica = self.owner(key, salt) or self.owner(self._earlier_keys.pop(key or "", None), salt)
        if replica is None or replica not in loads:
            replica = self._best_cached(blocks, loads)
        if key is not None:
            remember(self._owners, _digest(key, salt), replica, MAX_KEYS)
        self._turn += 1
        self._last_turns[replica] = self._turn
        self._note(replica, blocks)
        return replica

    def note_answer(
        self, replica: str, request: GenerationRequest, token_ids: Sequence[int], model: str = ""
    ) -> None:
        if replica in self._blocks:
            context = [*(request.prompt_token_ids or ()), *token_ids]
            self._note(replica, _blocks_of(context, request, model))

    def _best_cached(self, blocks: Sequence[int], loads: Mapping[str, int]) -> str:
        """Of the replicas that are not overloaded, the least busy with the longest prefix."""
        least = min(loads.values())
        limit = least + max(LOAD_SLACK, least // 2)
        if least < self._max_in_flight:
            limit = min(limit, self._max_in_flight)  # Nothing waits while another has room.
        best = {replica for replica, load in loads.items() if load < limit}
        for block in blocks:
            if not (holders := best.intersection(self._holders.get(block, ()))):
                break
            best = holders
        return min(sorted(best), key=lambda replica: (loads[replica], self._last_turns[replica]))

    def _note(self, replica: str, blocks: Sequence[int]) -> None:
        held = self._blocks[replica]
        for block in reversed(blocks):  # Tails are evicted first.
            held[block] = None
            held.move_to_end(block)
            self._holders.setdefault(block, set()).add(replica)
        while len(held) > self._block_limits[replica]:
            self._forget(held.popitem(last=False)[0], replica)

    def _forget(self, block: int, replica: str) -> None:
        self._holders[block].remove(replica)
        if not self._holders[block]:
            del self._holders[block]


def remember(table: OrderedDict[_Key, _Value], key: _Key, value: _Value, limit: int) -> None:
    """Past `limit` entries, the one that was set longest ago is forgotten."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)


def _digest(key: str, salt: str | None) -> int:
    return xxh3_128_intdigest(repr((key, salt)).encode())


def _blocks_of(token_ids: Sequence[int], request: GenerationRequest, model: str) -> list[int]:
    """A hash for each whole block, of its tokens and all before them.

    All images have the same tokens, so the first one's digest tells such chats apart.
    """
    first_image = [image.digest for image in getattr(request, "images", ())[:1]]
    root = request.cache_salt, request.adapter or model, first_image
    tokens = memoryview(array("i", token_ids))
    blocks, block = [], xxh3_64_intdigest(repr(root).encode())
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        block = xxh3_64_intdigest(tokens[end - BLOCK_TOKENS : end], seed=block)
        blocks.append(block)
    return blocks
