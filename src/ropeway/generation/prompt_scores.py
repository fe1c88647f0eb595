"""Prompt logprobs kept beside a page, so that a request which needs them can still skip it."""

from collections.abc import Sequence

from ropeway.core.results import TokenLogprob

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
        self._by_follower[follower] = copied(scores)
        if len(self._by_follower) > _MAX_FOLLOWERS:
            del self._by_follower[next(iter(self._by_follower))]

    def find(self, follower: int, top_count: int) -> Sequence[TokenLogprob] | None:
        scores = self._by_follower.get(follower)
        return scores if scores and len(scores[0].top) >= top_count else None


def copied(scores: Sequence[TokenLogprob], top_count: int | None = None) -> list[TokenLogprob]:
    """Callers own the scores in their results, and may change them."""
    return [TokenLogprob(each.token_id, each.logprob, each.top[:top_count]) for each in scores]
