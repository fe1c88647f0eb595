"""One generation request on its way through the replicas, of which any may die under it."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial

from ropeway.cluster.fleet import MAX_ATTEMPTS, Fleet, Member
from ropeway.cluster.messages import Generate, Progress
from ropeway.core.constraint import Constraint
from ropeway.core.errors import EngineClosedError
from ropeway.core.pooling import PoolingRequest
from ropeway.core.request import PreparedRequest
from ropeway.core.results import Choice, GenerationResult, Message, TokenChunk, TokenLogprob, Usage
from ropeway.engine.output import told_seed

logger = logging.getLogger(__name__)


class Generation:
    """Its seed is fixed, and noise depends on position. So a replica that is given the tokens so
    far samples the very ones that would have come next, and `on_progress` never sees the join.

    That takes a replica with the same fingerprint. If only others are left, one of them goes on,
    and the answer has no fingerprint from there, since none of them would give it.
    """

    def __init__(
        self,
        fleet: Fleet,
        model: str,
        request: PreparedRequest,
        request_id: str,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._fleet = fleet
        self._model = model
        self._request = _portable(request)
        self._id = request_id
        self._on_progress = on_progress
        self._chunks: list[list[TokenChunk]] = [[] for _ in range(request.n)]
        self._prompt_logprobs: list[TokenLogprob | None] | None = None
        self._results: dict[int | None, GenerationResult] = {}
        self._failed: list[Member] = []
        self._starter: Member | None = None
        self._has_started = False
        self._fingerprints: set[str | None] = set()
        """Of all that have given a part of the answer."""
        self.has_moved = False

    async def run(self) -> GenerationResult:
        await self._run(None)
        if not self.has_moved:
            return self._results[None]
        logger.info("Request %s goes on from where its replica stopped", self._id)
        unfinished = [i for i, c in enumerate(self._chunks) if not (c and c[-1].finish_reason)]
        runs = [asyncio.create_task(self._run(index)) for index in unfinished]
        try:
            await asyncio.gather(*runs)
        finally:
            for run in runs:
                run.cancel()
        return self._joined_result()

    async def _run(self, choice: int | None) -> None:
        """Of one choice, or of the whole request until it is lost after it has started."""
        fleet, request = self._fleet, self._request
        for attempt in range(1, MAX_ATTEMPTS + 1):
            candidates = await fleet.candidates(self._failed)
            if choice is not None:
                candidates = self._like_the_first(candidates) or candidates
            loads = {m.id: len(m.calls) for m in candidates}
            member = fleet.members[fleet.placement.choose(request, loads, self._model)]
            token_ids = () if choice is None else self._token_ids(choice)
            order = Generate(self._model, request, self._id, choice, token_ids)
            try:
                await fleet.call(member, order, partial(self._take, member, choice))
            except EngineClosedError:
                self._failed.append(member)
                if choice in self._results:
                    return
                if choice is None and self._has_started:
                    self.has_moved = True
                    return
                if attempt == MAX_ATTEMPTS:
                    raise
            else:
                return

    def _like_the_first(self, members: list[Member]) -> list[Member]:
        """Those that are known to give the bits of the replica that began the answer."""
        wanted = self._starter.fingerprint_of(self._model) if self._starter else None
        return [m for m in members if wanted and m.fingerprint_of(self._model) == wanted]

    @property
    def _fingerprint(self) -> str | None:
        return next(iter(self._fingerprints)) if len(self._fingerprints) == 1 else None

    def _take(self, member: Member, choice: int | None, progress: Progress) -> None:
        self._has_started = not isinstance(self._request, PoolingRequest)  # That one starts over.
        self._starter = self._starter or member
        for chunk in progress.chunks:
            self._fingerprints.add(chunk.system_fingerprint)
            chunk.system_fingerprint = self._fingerprint
            self._chunks[chunk.index].append(chunk)
            if chunk.prompt_logprobs is not None:
                self._prompt_logprobs = list(chunk.prompt_logprobs)
        if progress.result:
            self._results[choice] = progress.result
            self._fleet.placement.note_answer(
                member.id, self._request, progress.result.token_ids, self._model
            )
        self._on_progress(progress)

    def _token_ids(self, choice: int) -> list[int]:
        return [token_id for chunk in self._chunks[choice] for token_id in chunk.token_ids]

    def _joined_result(self) -> GenerationResult:
        choices = []
        for index, chunks in enumerate(self._chunks):
            assert chunks[-1].finish_reason
            ending = self._results.get(index)
            logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs or ()]
            text = "".join(chunk.text for chunk in chunks)
            choices.append(
                Choice(
                    index=index,
                    text=text,
                    message=Message(text),
                    token_ids=self._token_ids(index),
                    finish_reason=chunks[-1].finish_reason,
                    logprobs=None if self._request.logprobs is None else logprobs,
                    stop_string=ending.choices[0].stop_string if ending else None,
                )
            )
        prompt_tokens = len(self._request.prompt_token_ids or ())
        cached_tokens = min((r.usage.cached_tokens for r in self._results.values()), default=0)
        usage = Usage(
            prompt_tokens,
            sum(len(choice.token_ids) for choice in choices),
            min(cached_tokens, prompt_tokens),
        )
        return GenerationResult(
            request_id=self._id,
            choices=choices,
            usage=usage,
            prompt_logprobs=self._prompt_logprobs,
            system_fingerprint=self._fingerprint,
            seed=told_seed(self._request),
        )


def _portable(request: PreparedRequest) -> PreparedRequest:
    """A compiled grammar can't be pickled, so the replica compiles it again."""
    if request.constraint is None:
        return request
    source = {field.name: getattr(request.constraint, field.name) for field in fields(Constraint)}
    return replace(request, constraint=Constraint(**source))
