"""Compiles a `Constraint` with llguidance, and follows an answer through it."""

import json
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from ropeway.core.constraint import Constraint
from ropeway.core.errors import InvalidRequestError
from ropeway.text.grammar.json_schema import JSON_STYLE, json_rules
from ropeway.text.grammar.vocabulary import index_vocabulary
from ropeway.text.tokenizer import Tokenizer

MAX_CONSTRAINT_CHARACTERS = 256_000

_MAX_ERROR_CHARACTERS = 500
# Masks are made outside the tick, so these only bound what a request costs itself.
_LIMITS = LLParserLimits(
    max_items_in_row=10_000, step_max_items=500_000, step_lexer_fuel=2_000_000, verbose_errors=False
)
_OUR_OPTIONS = re.escape(json.dumps({"x-guidance": JSON_STYLE}).rstrip("}"))
_JSON_RULE = re.compile(rf"^(\w+): %json ({_OUR_OPTIONS}.*)$", re.MULTILINE)
_RULE_WITH_STOP = re.compile(r"^[ \t]*\w+[ \t]*\[[^\]\n]*\bstop[ \t]*=", re.MULTILINE)

_vocabularies = WeakKeyDictionary[Tokenizer, LLTokenizer]()
_vocabularies_lock = threading.Lock()


@dataclass(frozen=True, slots=True, kw_only=True)
class CompiledConstraint(Constraint):
    """What a prepared request carries. Nothing advances `start`: each answer takes a copy."""

    start: LLMatcher = field(compare=False, repr=False)
    source: str = field(compare=False, repr=False)
    """What llguidance compiled."""
    vocabulary: LLTokenizer = field(compare=False, repr=False)
    tokenizer: Tokenizer = field(compare=False, repr=False)
    """Kept alive for `vocabulary`, which refers to it weakly."""


def compile_constraint(
    constraint: Constraint, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]
) -> CompiledConstraint:
    """Raises `InvalidRequestError`. The slow part runs without the GIL."""
    if not eos_token_ids:
        raise _refusal("This model has no end-of-sequence token to end the answer with")
    with _vocabularies_lock:
        if tokenizer not in _vocabularies:
            _vocabularies[tokenizer] = index_vocabulary(tokenizer, vocab_size, eos_token_ids)
        vocabulary = _vocabularies[tokenizer]
    if isinstance(constraint, CompiledConstraint) and constraint.vocabulary is vocabulary:
        return constraint
    try:
        source = _grammar_of(constraint)
        start = _compile(source, vocabulary)
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(str(error)) from None
    return CompiledConstraint(
        json_schema=constraint.json_schema,
        regex=constraint.regex,
        choice=constraint.choice,
        grammar=constraint.grammar,
        strict=constraint.strict,
        start=start,
        source=source,
        vocabulary=vocabulary,
        tokenizer=tokenizer,
    )


class Masks(NamedTuple):
    """The next token's mask, and one more after each of `token_ids`."""

    token_ids: list[int]
    masks: list[NDArray[np.int32]]

    def cut(self, token_count: int) -> "Masks":
        return Masks(self.token_ids[:token_count], self.masks[: token_count + 1])


class GrammarCursor:
    """One answer's place in its grammar. What it allows depends on the answer's tokens alone.

    Whatever can be slow runs without the GIL.
    """

    def __init__(self, constraint: CompiledConstraint, prompt_length: int) -> None:
        self._constraint = constraint
        self._eos_ids = constraint.vocabulary.eos_tokens
        self._prompt_length = self._position = prompt_length
        self._matcher = constraint.start  # copied when first moved: a queued request needs none
        self._is_alone = False
        """Whether the matcher has a lexer of its own, which no guess or other answer touches."""
        self._next_mask = np.zeros(0, np.int32)

    @property
    def error(self) -> str:
        """Why it allows no token any more, if that is so."""
        return self._matcher.get_error().partition("\n")[0][:_MAX_ERROR_CHARACTERS]

    def advance(self, token_ids: Sequence[int], room: int = 0) -> Masks:
        """Move to the end of a request's text, and look through up to `room` forced tokens."""
        if self._matcher is self._constraint.start:
            self._matcher = self._matcher.deep_copy()
        for token_id in token_ids[self._position :]:
            _consume(self._matcher, token_id)
        self._position = len(token_ids)
        self._next_mask = self._mask(self._matcher)
        if self._matcher.is_error() and not self._is_alone:
            self._replay_alone(token_ids[self._prompt_length :])
        found = Masks([], [self._next_mask])
        ahead = None
        while len(found.token_ids) < room and not self._is_alone:
            if (forced := _only_token(found.masks[-1])) is None:
                break
            ahead = ahead or self._matcher.deep_copy()
            if not self._extend(found, ahead, forced):
                break
        return found

    def masks_along(self, guessed: Sequence[int]) -> Callable[[], Masks]:
        """The work of following guesses while they are allowed. It may outlast the next move."""
        guessed = () if self._is_alone else tuple(guessed)
        return partial(self._follow, self._matcher.deep_copy(), self._next_mask, guessed)

    def _follow(self, ahead: LLMatcher, mask: NDArray[np.int32], guessed: Sequence[int]) -> Masks:
        found = Masks([], [mask])
        for token_id in guessed:
            is_allowed = found.masks[-1][token_id // 32] >> token_id % 32 & 1
            if not (is_allowed and self._extend(found, ahead, token_id)):
                break
        return found

    def _extend(self, found: Masks, ahead: LLMatcher, token_id: int) -> bool:
        if token_id in self._eos_ids:
            return False
        _consume(ahead, token_id)
        mask = self._mask(ahead)
        if not ahead.is_error():
            found.token_ids.append(token_id)
            found.masks.append(mask)
        return not ahead.is_error()

    def _replay_alone(self, answer: Sequence[int]) -> None:
        """Copies share a lexer and its limits, so a failure may be a guess's or a sibling's."""
        self._is_alone = True
        self._matcher = _compile(self._constraint.source, self._constraint.vocabulary)
        self._next_mask = self._mask(self._matcher)
        for token_id in answer:
            _consume(self._matcher, token_id)
            self._next_mask = self._mask(self._matcher)

    def _mask(self, matcher: LLMatcher) -> NDArray[np.int32]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)
        mask = mask[: -(-self._constraint.vocabulary.vocab_size // 32)]
        # A failed matcher allows EOS, which would pass a broken answer off as whole.
        return np.zeros_like(mask) if matcher.is_error() else mask


class _Consumer(threading.local):
    """Moves a matcher without the GIL, which llguidance lets go of only for two or more."""

    def __init__(self) -> None:
        self._parts: tuple[LLExecutor, LLMatcher] | None = None

    def __call__(self, matcher: LLMatcher, token_id: int) -> None:
        self._parts = self._parts or (
            LLExecutor(1),
            LLMatcher(LLTokenizer("byte"), "", log_level=0),
        )
        executor, failed_matcher = self._parts
        executor.consume_token_par([(matcher, token_id), (failed_matcher, 0)])


_consume = _Consumer()


def _only_token(mask: NDArray[np.int32]) -> int | None:
    if np.count_nonzero(mask) != 1:
        return None
    index = int(np.flatnonzero(mask)[0])
    word = int(mask[index]) & 0xFFFFFFFF
    return 32 * index + word.bit_length() - 1 if word.bit_count() == 1 else None


def _compile(grammar: str, vocabulary: LLTokenizer) -> LLMatcher:
    """Never cached: a matcher's copies share its lexer, so one that fails would fail the rest."""
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # some faults show only now, and the first mask is the slowest
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


def _grammar_of(constraint: Constraint) -> str:
    if constraint.regex is not None:
        return grammar_from("regex", _bounded(constraint.regex))
    if constraint.grammar is not None:
        if _RULE_WITH_STOP.search(_bounded(constraint.grammar)):
            raise ValueError("a rule's stop= would take back text already sent; use suffix=")
        return _JSON_RULE.sub(_expanded, grammar_from("grammar", constraint.grammar))
    if constraint.choice is not None:
        # One lexeme: as rules, a few thousand alternatives would pass the parser's limit.
        options = (json.dumps(option, ensure_ascii=False) for option in constraint.choice)
        return grammar_from("lark", _bounded("start: CHOICE\nCHOICE: " + " | ".join(options)))
    return json_rules("start", schema_of(constraint))


def schema_of(constraint: Constraint) -> dict[str, Any]:
    """Its schema as plain data, with llguidance's options. Raises `ValueError` or `TypeError`."""
    schema: Any = constraint.json_schema
    if constraint.output_type:
        try:
            schema = schema.model_json_schema()
        except Exception as error:  # A class's own code runs, and can fail in any way.
            raise ValueError(f"{schema.__name__} has no JSON schema: {error}") from error
    text = schema if isinstance(schema, str) else json.dumps(dict(schema), ensure_ascii=False)
    parsed = json.loads(_bounded(text))
    if not isinstance(parsed, dict):
        raise ValueError("a schema must be a JSON object")
    options = JSON_STYLE | {"lenient": not constraint.strict} | parsed.get("x-guidance", {})
    return parsed | {"x-guidance": options}


def _expanded(rule: re.Match[str]) -> str:
    """A schema within a reply's grammar is translated as one that stands alone is."""
    return json_rules(rule[1], json.loads(rule[2]))


def _bounded(text: str) -> str:
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise ValueError(
            f"it has {len(text)} characters, and the most is {MAX_CONSTRAINT_CHARACTERS}"
        )
    return text


def _refusal(reason: str) -> InvalidRequestError:
    message = f"The constraint can't be used: {reason.strip()[:_MAX_ERROR_CHARACTERS]}"
    return InvalidRequestError(message, "constraint")
