"""Compiles a `Constraint` with llguidance, and follows an answer through it."""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from
from numpy.typing import NDArray

from ropeway.core.constraint import Constraint
from ropeway.core.errors import InvalidRequestError
from ropeway.text.grammar_vocabulary import index_vocabulary
from ropeway.text.tokenizer import Tokenizer

MAX_CONSTRAINT_CHARACTERS = 256_000

_MAX_ERROR_CHARACTERS = 500
_LIMITS = LLParserLimits(verbose_errors=False)
_RULE_WITH_STOP = re.compile(r"^[ \t]*\w+[ \t]*\[[^\]\n]*\bstop[ \t]*=", re.MULTILINE)

_vocabularies = WeakKeyDictionary[Tokenizer, LLTokenizer]()
_vocabularies_lock = threading.Lock()


@dataclass(frozen=True, slots=True, kw_only=True)
class CompiledConstraint(Constraint):
    """What a prepared request carries. Nothing advances `start`: each answer takes a copy."""

    start: LLMatcher = field(compare=False, repr=False)
    vocabulary: LLTokenizer = field(compare=False, repr=False)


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
        start = _compile(_grammar_of(constraint), vocabulary)
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(str(error)) from None
    return CompiledConstraint(
        json_schema=constraint.json_schema,
        regex=constraint.regex,
        choice=constraint.choice,
        grammar=constraint.grammar,
        start=start,
        vocabulary=vocabulary,
    )


class GrammarCursor:
    """One answer's place in its grammar. What it allows depends on the answer's tokens alone."""

    def __init__(self, constraint: CompiledConstraint, prompt_length: int) -> None:
        self._start = constraint.start
        self._vocabulary = constraint.vocabulary
        self._eos_ids = constraint.vocabulary.eos_tokens
        self._prompt_length = prompt_length
        self._can_look_ahead = True
        self._matcher = self._start.deep_copy()
        self._position = prompt_length

    @property
    def error(self) -> str:
        """Why it allows no token any more, if that is so."""
        return self._matcher.get_error().partition("\n")[0][:_MAX_ERROR_CHARACTERS]

    def advance(self, token_ids: Sequence[int]) -> list[int]:
        """Move to the end of a request's text, and return the tokens that must come next."""
        self._matcher.consume_tokens(list(token_ids[self._position :]))
        self._position = len(token_ids)
        return self._matcher.compute_ff_tokens()

    def masks_along(self, guessed: Sequence[int]) -> list[NDArray[np.int32]]:
        """The next token's mask, and one more after each guessed token while they are allowed."""
        masks = [self._mask()]
        for token_id in guessed if self._can_look_ahead else ():
            if token_id in self._eos_ids or not masks[-1][token_id // 32] >> token_id % 32 & 1:
                break
            self._matcher.consume_token(token_id)
            masks.append(self._mask())
        if len(masks) > 1 and not self._matcher.rollback(len(masks) - 1):
            # Some lexemes can't be undone, and a wrong guess may pass a limit. Either ruins the
            # matcher, so the next `advance` replays the answer.
            self._can_look_ahead = False
            self._matcher, self._position = self._start.deep_copy(), self._prompt_length
            return masks[:1]
        return masks

    def _mask(self) -> NDArray[np.int32]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        mask = mask[: -(-self._vocabulary.vocab_size // 32)]
        # A failed matcher allows EOS, which would pass a broken answer off as whole.
        return np.zeros_like(mask) if self._matcher.is_error() else mask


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
        return grammar_from("grammar", constraint.grammar)
    if constraint.choice is not None:
        # One lexeme: as rules, a few thousand alternatives would pass the parser's limit.
        options = (json.dumps(option, ensure_ascii=False) for option in constraint.choice)
        return grammar_from("lark", _bounded("start: CHOICE\nCHOICE: " + " | ".join(options)))
    schema = constraint.json_schema
    text = schema if isinstance(schema, str) else json.dumps(dict(schema or {}), ensure_ascii=False)
    # Fixed white space makes keys and punctuation forced tokens, and a model can't pad for ever.
    return LLMatcher.grammar_from_json_schema(
        _bounded(text),
        defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    )


def _bounded(text: str) -> str:
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise ValueError(
            f"it has {len(text)} characters, and the most is {MAX_CONSTRAINT_CHARACTERS}"
        )
    return text


def _refusal(reason: str) -> InvalidRequestError:
    message = f"The constraint can't be used: {reason.strip()[:_MAX_ERROR_CHARACTERS]}"
    return InvalidRequestError(message, "constraint")
