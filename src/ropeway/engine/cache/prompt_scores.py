"""Prompt logprobs kept beside a page, so that a request which needs them can still skip it.

In the functions, `end` is the position after a page's last.
"""

from collections.abc import Sequence

from ropeway.core.results import TokenLogprob
from ropeway.engine.output import OutputProcessor

_MAX_FOLLOWERS = 8


class PageScores:
    """The scores that one page's positions gave.

    A position scores the token after it, so the last score is of a token beyond the page, which
    its hash doesn't cover. They are therefore kept by that token, for the latest few.
    """

    __slots__ = ("_by_follower",)

    def __init__(self) -> None:
        self._by_follower: dict[int, Sequence[TokenLogprob]] = {}

    def keep(self, scores: Sequence[TokenLogprob]) -> None:
        follower = scores[-1].token_id
        self._by_follower.pop(follower, None)
        self._by_follower[follower] = _copied(scores)
        if len(self._by_follower) > _MAX_FOLLOWERS:
            del self._by_follower[next(iter(self._by_follower))]

    def find(self, follower: int, top_count: int) -> Sequence[TokenLogprob] | None:
        scores = self._by_follower.get(follower)
        return scores if scores and len(scores[0].top) >= top_count else None


def keep_scores(
    work: OutputProcessor, kept: dict[bytes, PageScores], key: bytes, end: int, page_tokens: int
) -> None:
    known = (work.prompt_logprobs or [])[end - page_tokens + 1 : end + 1]
    if len(known) == page_tokens:
        kept.setdefault(key, PageScores()).keep([score for score in known if score])


def scored_length(
    work: OutputProcessor, kept: Sequence[PageScores | None], page_tokens: int
) -> int:
    """How many of the prompt's first pages a request has the scores of, or can get them for."""
    for index, page in enumerate(kept):
        if _missing(work, page, (index + 1) * page_tokens) is None:
            return index
    return len(kept)


def adopt_scores(work: OutputProcessor, kept: PageScores | None, end: int) -> None:
    if work.prompt_logprobs and (scores := _missing(work, kept, end)):
        work.prompt_logprobs += _copied(scores, work.request.prompt_logprobs)


def _missing(
    work: OutputProcessor, kept: PageScores | None, end: int
) -> Sequence[TokenLogprob] | None:
    """The page's scores that the request has yet to get, or None if they aren't kept."""
    unscored = work.first_unscored_position
    if unscored is None or unscored >= end:
        return ()
    scores = kept.find(work.token_ids[end], work.request.prompt_logprobs or 0) if kept else None
    return scores and scores[unscored - end :]


def _copied(scores: Sequence[TokenLogprob], top_count: int | None = None) -> list[TokenLogprob]:
    """Callers own the scores in their results, and may change them."""
    return [TokenLogprob(each.token_id, each.logprob, each.top[:top_count]) for each in scores]
