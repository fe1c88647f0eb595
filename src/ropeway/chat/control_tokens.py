"""Lets a chat's template make control tokens, and keeps all else that spells one as text.

No search of a client's fields could do that, since a template may join, trim or bracket them. So
the template's own tokens are stamped before it runs, with a secret that never leaves the process,
and only a stamped token becomes its id.
"""

import functools
import re
from collections.abc import Collection, Iterable, Sequence

import tokenizers
from tokenizers import AddedToken

from ropeway.chat.formats import FORMATS, THOUGHT_MARKERS
from ropeway.chat.formats.grammar import marker_parts
from ropeway.chat.stamp import STAMP
from ropeway.text.long_text import token_starts
from ropeway.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")
_THOUGHT_MARKERS = {part for pair in THOUGHT_MARKERS for m in pair for part in marker_parts(m)}
_CALL_MARKERS = {m for form in FORMATS.values() if not form.frames_text for m in form.markers}
_MARKERS = {m for form in FORMATS.values() for m in form.markers + form.result_markers}
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_OF_ROLE = "\ua48c"
_ROLE_STAMP = STAMP + _OF_ROLE


def unstamped(text: str) -> str:
    return text.replace(_ROLE_STAMP, "").replace(STAMP, "")


class ControlTokens:
    """Of one tokenizer and one template, given as its pieces of literal text.

    They are the special tokens, and the other added tokens that steer a turn: those in brackets
    that the template writes, and the markers of thoughts, calls and results.
    """

    def __init__(self, tokenizer: Tokenizer, literals: Collection[str]) -> None:
        self._tokenizer = tokenizer
        backend, named_tokens = tokenizer.backend, tokenizer.named_tokens
        self._added: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        special, ids = tokenizer.special_token_texts, tokenizer.added_token_ids
        candidates = special.union(filter(_BRACKETED.fullmatch, ids))
        source = "\0".join(literals)
        written = {text for text in candidates if text in source}
        written.update(named_tokens.values(), _THOUGHT_MARKERS, _MARKERS)
        written.intersection_update(ids)
        whole = _any_of(written)
        role_openings = _role_openings(candidates, literals, re.sub(whole, "\0", source))
        self._ids = {text: ids[text] for text in written.union(role_openings)}
        self._control_ids = frozenset(ids[text] for text in special.union(self._ids))
        # Whether the tokenizer finds one of these depends on what is next to it.
        self._fickle = {
            text
            for text, id_ in self._ids.items()
            if (token := self._added[id_]).single_word or (token.normalized and backend.normalizer)
        }
        self._in_literal = re.compile(f"({whole})|{_any_of(role_openings.values())}")
        self._in_reply = re.compile(
            _any_of(written.intersection(_THOUGHT_MARKERS | (_CALL_MARKERS - special)))
        )
        self._in_prompt = re.compile(
            f"{STAMP}(?:(?={whole})|{_OF_ROLE}(?={_any_of(role_openings)}))({_any_of(self._ids)})"
        )
        self._idle_stamp = re.compile(f"{STAMP}(?!{whole})")
        self.variables = {name: self.stamp_literal(text) for name, text in named_tokens.items()}
        """Such as `bos_token`, for the template."""

    def stamp_literal(self, text: str) -> str:
        """For a piece of the template itself."""
        return self._in_literal.sub(lambda m: (STAMP if m[1] else _ROLE_STAMP) + m[0], text)

    def stamp_reply(self, content: str) -> str:
        """The assistant's own words keep the markers of its thoughts and calls.

        Templates look for `</think>` there, and a prefill may open either.
        """
        return self._in_reply.sub(lambda marker: STAMP + marker[0], content)

    def without_idle_stamps(self, content: str) -> str:
        """A marker that is no token here must equal the template's, which has no stamp."""
        return self._idle_stamp.sub("", content)

    def encode(self, prompt: str, max_model_len: int | None) -> list[int]:
        """The ids of a rendered prompt. It has its own special tokens: more would double BOS."""
        encode = functools.partial(
            self._tokenizer.encode, field="messages", add_special_tokens=False
        )
        pieces = self._in_prompt.split(prompt)
        tokens = pieces[1::2]
        if self._fickle.isdisjoint(tokens):
            token_ids = encode(unstamped("".join(pieces)), max_model_len)
            found = filter(self._control_ids.__contains__, token_ids)
            if list(found) == [self._ids[token] for token in tokens]:
                return token_ids
        pieces[::2] = map(unstamped, pieces[::2])
        pieces[1::2] = [STAMP + token for token in tokens]
        twin, meanings = self._twin
        stamped_ids = {_id_of(twin, token) for token in set(pieces[1::2])}
        twin_ids = encode(text := "".join(pieces), max_model_len, backend=twin)
        if sum(map(stamped_ids.__contains__, twin_ids)) < len(tokens):
            twin_ids = encode(_without_missed_stamps(twin, text, stamped_ids), backend=twin)
        return [id_ for twin_id in twin_ids for id_ in meanings.get(twin_id, (twin_id,))]

    @functools.cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, Sequence[int]]]:
        """A tokenizer that knows control tokens only by their stamps, and what its ids stand for.

        It reads the whole prompt at once, so text is split, merged and given prefix spaces just as
        it would be by the original, whose vocabulary it shares.
        """
        backend = self._tokenizer.backend
        twin = tokenizers.Tokenizer(model := backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        # New ids start at the count of tokens, which is a taken id if the vocabulary has gaps.
        vocabulary = twin.get_vocab()
        gaps = max(vocabulary.values(), default=0) + 1 - len(vocabulary)
        twin.add_tokens([AddedToken(f"{_ROLE_STAMP}{n}", normalized=False) for n in range(gaps)])
        kept = {id_: token for id_, token in self._added.items() if id_ not in self._control_ids}
        kept |= {id_: _stamped(self._added[id_]) for id_ in self._ids.values()}
        twin.add_tokens(list(kept.values()))
        # A vocabulary's own merges may reach a control token.
        meanings: dict[int, Sequence[int]] = {
            id_: [piece.id for letter in text for piece in model.tokenize(letter)]
            for id_ in self._control_ids
            if (text := model.id_to_token(id_)) and text != getattr(model, "unk_token", None)
        }
        return twin, meanings | {_id_of(twin, t.content): [id_] for id_, t in kept.items()}


def _id_of(tokenizer: tokenizers.Tokenizer, added_token: str) -> int:
    token_id: int | None = tokenizer.token_to_id(added_token)
    assert token_id is not None
    return token_id


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest, as a tokenizer does."""
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))) or "(?!)"


def _role_openings(tokens: Iterable[str], literals: Iterable[str], source: str) -> dict[str, str]:
    """The tokens that a template builds as in `'<|' + role + '|>'`, each with its first part."""
    roles = _any_of([*_ROLES, *filter(str.isalpha, literals)])
    pattern = re.compile(rf"(\W+)(?:{roles})([\W_].*)", re.IGNORECASE)
    return {
        token: match[1]
        for token in tokens
        if (match := pattern.fullmatch(token)) and match[1] in source and match[2] in source
    }


def _stamped(token: AddedToken) -> AddedToken:
    return AddedToken(
        STAMP + token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
    )


def _without_missed_stamps(twin: tokenizers.Tokenizer, text: str, ids: Collection[int]) -> str:
    """Where the tokenizer takes the template's token for text, it must not spell out the stamp."""
    found = {text.find(STAMP, start) for start in token_starts(twin, text, ids)}
    return re.sub(STAMP, lambda stamp: stamp[0] if stamp.start() in found else "", text)
