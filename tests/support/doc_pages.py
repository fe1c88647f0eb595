"""The Markdown pages of the repository, and their code blocks, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby, pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_NOT_RUN = re.compile(r"<!-- not run: \S.*-->")


@dataclass(frozen=True)
class Block:
    """A fenced block. `<!-- not run: REASON -->` on the line before says why it can't run."""

    language: str
    text: str
    line: int
    can_run: bool

    def commands(self):
        """Each simple command of a shell block, as words, without assignments or redirections."""
        # A line break ends a command, but the one that ends a comment is dropped with it.
        text = re.sub(r"(^| )#.*", "", self.text, flags=re.MULTILINE).replace("\\\n", " ")
        lexer = shlex.shlex(text, posix=True, punctuation_chars="&|;<>\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
        for is_separator, run in groupby(lexer, lambda word: set(word) <= set("&|;\n")):
            words = list(run)
            while words and re.match(r"\w+=", words[0]):
                del words[0]
            end = next((at for at, word in enumerate(words) if word in ("<", ">", ">>")), None)
            if words and not is_separator:
                yield words[:end]


@dataclass(frozen=True)
class Page:
    """One Markdown file."""

    path: Path

    def __str__(self):
        return str(self.path.relative_to(ROOT))

    @cached_property
    def text(self):
        return self.path.read_text("utf-8")

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.text)

    def blocks(self, language):
        return [
            Block(language, token.content, token.map[0] + 1, not _NOT_RUN.match(before.content))
            for before, token in pairwise(self._tokens)
            if token.type == "fence" and token.info == language
        ]

    @property
    def links(self):
        spans = [span for token in self._tokens for span in token.children or ()]
        return [target for s in spans if (target := s.attrGet("href") or s.attrGet("src"))]

    @property
    def anchors(self):
        """As GitHub makes them from the headings."""
        titles = [t.content for b, t in pairwise(self._tokens) if b.type == "heading_open"]
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


page_at = cache(Page)
MANUAL = [page_at(path) for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]
PAGES = [*MANUAL, page_at(ROOT / "CHANGELOG.md"), page_at(ROOT / "benchmarks/README.md")]
