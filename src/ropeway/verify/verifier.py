"""Decides whether a model gave a recorded answer, by replaying its request."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import chain, islice, repeat
from typing import Literal, NamedTuple

import orjson

from ropeway.core.errors import ExecutionError, InvalidRequestError
from ropeway.core.pooling import PoolingRequest
from ropeway.core.request import PreparedRequest
from ropeway.core.results import GenerationResult
from ropeway.engine.pipeline import RequestPipeline
from ropeway.models.language_model import LanguageModel
from ropeway.server.llm.answer import Exchange
from ropeway.server.llm.routes import prepare_exchange
from ropeway.serving.served_model import ServedModel
from ropeway.verify.bodies import (
    Difference,
    choices_of,
    created_at,
    differences,
    is_cut_off,
    output_token_count,
    text_of,
    token_ids_of,
)
from ropeway.verify.records import Json, Record
from ropeway.verify.replay import Expected, Replayer
from ropeway.verify.report import first_difference

Outcome = Literal["verified", "different", "undecided", "failed"]

# A changed text may take a few more tokens than its record counts.
_SPARE_TOKENS = 16
_UNSEEDED = -1  # As a request's own seed it would mean "any", so it can only have been drawn.
_TIME_OF_DAY = re.compile("%-?[HIMSRTXcfpsr]")


class Verdict(NamedTuple):
    """`failed` is for a record of an error, which has no answer to check."""

    outcome: Outcome
    reason: str = ""


class _Replay(NamedTuple):
    requests: Sequence[PreparedRequest]
    results: list[GenerationResult]
    differences: list[Difference]


class _Clock:
    """Stands in for the time, which some chat templates write into the prompt."""

    def __init__(self, now: datetime) -> None:
        self._now = now
        self.patterns: set[str] = set()

    def __call__(self, pattern: str) -> str:
        self.patterns.add(pattern)
        return self._now.strftime(pattern)


class Verifier:
    """Never calls a true answer different. Where it lacks a fact, the answer is undecided."""

    def __init__(self, model: ServedModel, replayer: Replayer) -> None:
        self._model = replace(model, pipeline=_pipeline(model.pipeline.model))
        self._replayer = replayer

    def verify(self, record: Record) -> Verdict:
        if (answer := record.answer) is None:
            return Verdict("failed")
        model = self._model.for_name(record.request.get("model"))
        if not (recorded := answer.get("system_fingerprint")):
            return Verdict("undecided", "It has no system_fingerprint.")
        try:
            if recorded != (own := _fingerprint_for(model, record)):
                reason = f"Its system_fingerprint is {recorded!r:.40}, and this model's is {own!r}."
                return Verdict("undecided", reason)
            return self._verify_on_its_day(model, record, answer)
        except (InvalidRequestError, ExecutionError) as error:
            return Verdict("undecided", str(error))

    def _verify_on_its_day(self, model: ServedModel, record: Record, answer: Json) -> Verdict:
        """The server's time zone is unknown, so a dated prompt is tried for three days."""
        created, verdicts = created_at(answer), []
        for days in (0, -1, 1):
            clock = _Clock((created or datetime.now(UTC)) + timedelta(days))
            arguments = {**model.template_arguments, "strftime_now": clock}
            verdict = self._verify(replace(model, template_arguments=arguments), record, answer)
            if verdict.outcome != "different" or not clock.patterns:
                return verdict
            verdicts.append(verdict)
        if created is None or any(map(_TIME_OF_DAY.search, clock.patterns)):
            return Verdict("undecided", "Its prompt depends on the time at which it was sent.")
        return verdicts[0]

    def _verify(self, model: ServedModel, record: Record, answer: Json) -> Verdict:
        replay = self._replay(model, record, answer)
        if not replay.differences:
            return Verdict("verified")
        if _may_need_longer_context(replay, answer, model.max_model_len):
            reason = f"It may have had a longer context than this model's {model.max_model_len}."
            return Verdict("undecided", reason)
        if context := _shorter_context(replay, answer):
            pipeline = _pipeline(replace(model.pipeline.model, max_model_len=context))
            shorter = replace(model, pipeline=pipeline.for_adapter(replay.requests[0].adapter))
            if not self._replay(shorter, record, answer).differences:
                advice = f"If the server had --max-model-len {context}, give that here too."
                return Verdict("undecided", f"Its tokens are right, but it ends early. {advice}")
        tokenizer, skips = model.tokenizer, replay.requests[0].skip_special_tokens
        choices = [choice for result in replay.results for choice in result.choices]
        spell = tokenizer.visible_bytes if skips else tokenizer.token_bytes
        return Verdict("different", first_difference(replay.differences, choices, spell))

    def _replay(self, model: ServedModel, record: Record, answer: Json) -> _Replay:
        exchange = _prepare(model, record)
        count = output_token_count(answer)
        most_tokens = model.max_model_len if count is None else count + _SPARE_TOKENS
        recorded, results = chain(choices_of(answer), repeat({})), []
        for request in exchange.requests:
            choices = list(islice(recorded, request.n))
            if isinstance(request, PoolingRequest):  # Reading its texts is all that it ever took.
                results.append(model.backend.submit(request).result())
                continue
            if request.temperature and request.seed == _UNSEEDED:
                request = replace(request, seed=_told_seed(choices[0], answer))
            expected = [Expected(text_of(c), token_ids_of(c), most_tokens) for c in choices]
            results.append(self._replayer.replay(request, expected))
        replayed = orjson.loads(orjson.dumps(exchange.writer.whole(results)))
        return _Replay(exchange.requests, results, differences(answer, replayed))


def _pipeline(model: LanguageModel) -> RequestPipeline:
    return RequestPipeline(model, draw_seed=lambda: _UNSEEDED)


def _prepare(model: ServedModel, record: Record) -> Exchange:
    return prepare_exchange(model, record.url, record.request | {"model": None, "stream": False})


def _fingerprint_for(model: ServedModel, record: Record) -> str | None:
    """That of this model's answer."""
    engine = model.pipeline.model
    if engine.pooler:  # Its texts meet no chat template.
        return engine.system_fingerprint()
    request = _prepare(model, record).requests[0]
    own = engine.system_fingerprint(request.adapter, has_grammar=bool(request.constraint))
    return model.system_fingerprint(own)


def _told_seed(choice: Json, answer: Json) -> int:
    for seed in (choice.get("seed"), answer.get("seed")):
        if isinstance(seed, int):
            return seed
    raise InvalidRequestError("It was sampled, and neither it nor its request has the seed.")


def _may_need_longer_context(replay: _Replay, answer: Json, max_model_len: int) -> bool:
    """Whether this model's context, which is no part of its fingerprint, cut the replay short."""
    if isinstance(replay.requests[0], PoolingRequest):  # Its fingerprint has the context.
        return False
    lengths = [(r.usage.prompt_tokens, len(c.token_ids)) for r in replay.results for c in r.choices]
    is_longer = (output_token_count(answer) or 0) > sum(count for _, count in lengths)
    names_other_limit = all(each.place == ("stop_reason",) for each in replay.differences)
    return max(map(sum, lengths)) >= max_model_len and (is_longer or names_other_limit)


def _shorter_context(replay: _Replay, answer: Json) -> int | None:
    """The context that would have cut the replayed choices to the recorded number of tokens."""
    if not (is_cut_off(answer) and (count := output_token_count(answer))):
        return None
    lengths = [(r.usage.prompt_tokens, len(c.token_ids)) for r in replay.results for c in r.choices]

    def total(context: int) -> int:
        return sum(min(output, context - prompt) for prompt, output in lengths)

    contexts = range(max(lengths)[0] + 1, max(map(sum, lengths)) + 1)
    index = bisect_left(contexts, count, key=total)
    return contexts[index] if index < len(contexts) and total(contexts[index]) == count else None
