"""Step executors without a neural network."""

import math
import zlib
from array import array

import numpy as np

from ropeway.compute.batch import NO_PAGE, NO_TOKEN, SAMPLE, StepResult
from ropeway.compute.step_executor import StepExecutor
from ropeway.models.language_model import GenerationDefaults, LanguageModel
from tests.support.tokenizers import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer()
VOCAB_SIZE = 256
EOS = 2
RAISES = 254
"""A step that holds this token raises."""
NOT_FINITE = 255
"""Logits after this token are not finite."""
_TEXTS = {}
"""By the number that stands for a text: lists that start with its tokens and its numbers, and its
length. A window or a state holds too little to predict from, so the text is looked up here."""


def predict(context, seed):
    """The fake model: a token and its logprob, which depend on every token before."""
    digest = zlib.crc32(array("i", context).tobytes(), seed % 2**32)
    return 2 + digest % 64, -(digest % 1000) / 100


def within(mask, token):
    """The first token from this one on, wrapping round, that the mask allows."""
    if mask is None:
        return token
    candidates = (*range(token, VOCAB_SIZE), *range(token))
    return next((each for each in candidates if mask[each // 32] >> each % 32 & 1), NO_TOKEN)


def run_alone(prompt, max_tokens, seed=0, ignore_eos=True, choice=0, allowed=None):
    """What the fake model generates, worked out with no engine, pages or batches.

    `allowed` gives the mask that follows a text.
    """
    tokens = list(prompt)
    for _ in range(max_tokens):
        token = predict(tokens, seed + 1000 * choice)[0]
        tokens.append(within(allowed and allowed(tokens), token))
        if tokens[-1] == EOS and not ignore_eos:
            break
    return tokens[len(prompt) :]


class FakeExecutor(StepExecutor):
    """Predicts from what it reads back from its pages and slots, and raises if one is wrong.

    Like real keys, what is stored depends on all the text before it. `before_step` is called with
    each batch that has segments, to block or to raise; that ruins their slots.
    """

    attention_break_even_tokens = 2000

    def __init__(
        self,
        page_count=64,
        page_tokens=16,
        *,
        windows=(None,),
        slot_count=0,
        runs_ahead=False,
        tokenizer=TOKENIZER,
        **model_fields,
    ):
        """It has `page_count` pages for each of `windows`."""
        self.page_count = page_count * len(windows)
        self.cache_windows = windows
        self.state_slot_count = slot_count
        self.runs_ahead = runs_ahead
        self.continued_count = 0
        self.page_tokens = page_tokens
        fields = {
            "vocab_size": VOCAB_SIZE,
            "max_model_len": page_count * page_tokens,
            "generation_defaults": GenerationDefaults(eos_token_ids=(EOS,)),
            "fingerprint": lambda: bytes(32),
        }
        self.model = LanguageModel("fake", tokenizer, **fields | model_fields)
        self._cells = np.full((self.page_count, page_tokens), -1, np.int64)
        self.max_guess_count = 3 if slot_count else None
        # The state after a slot's known tokens, and after each guess, and where the first stands.
        self._states = np.full((slot_count, 5), -1, np.int64)
        self.page_memory, self.slot_memory = self._cells.view(np.uint8), self._states.view(np.uint8)
        self.before_step = lambda batch: None
        self.closed = False

    def step(self, batch):
        for source, destination in batch.slot_copies:
            self._states[destination] = self._states[source]
        slots = [segment.state_slot for segment in batch.segments] if self.state_slot_count else []
        if len(set(slots)) < len(slots) or min(slots, default=0) < 0:
            raise SystemError("A segment has no slot of its own.")
        try:
            return self._run(batch)
        except Exception:
            self._states[slots] = -1
            raise

    def _run(self, batch):
        if batch.segments:
            self.before_step(batch)
        result = StepResult([], [], [])
        for segment in batch.segments:
            context = self._store(segment)
            first_length = len(context) - len(segment.targets) + 1
            masks = segment.masks or [None] * len(segment.targets)
            for length, row in enumerate(zip(segment.targets, masks, strict=True), first_length):
                self._answer(context[:length], *row, segment.sampling, result)
        if batch.continues:
            self._scribble_ahead(batch)
        return result

    def _scribble_ahead(self, batch):
        """The worst that running ahead could do to the position after each segment."""
        self.continued_count += 1
        group_count = len(self.cache_windows)
        for segment in batch.segments:
            if self.state_slot_count or segment.masks or segment.targets[-1:] != (SAMPLE,):
                raise SystemError("This batch can't be continued.")
            index, offset = divmod(
                segment.start_position + len(segment.token_ids), self.page_tokens
            )
            self._cells[segment.page_ids[index * group_count :][:group_count], offset] = -1

    def close(self):
        self.closed = True

    def sample(self, context, sampling):
        return predict(context, sampling.seed + 1000 * sampling.choice)[0]

    def _store(self, segment):
        """Returns the text through the segment, as its pages and its slot tell it."""
        start, size = segment.start_position, self.page_tokens
        end, group_count = start + len(segment.token_ids), len(self.cache_windows)
        tables = [segment.page_ids[group::group_count] for group in range(group_count)]
        remembered = []
        for group, window in enumerate(self.cache_windows):
            first = max(0, start - window + 1) if window else 0
            pages = tables[group][first // size : -(-end // size)]
            if NO_PAGE in pages or len(tables[group]) * size < end:
                raise SystemError("A page is missing.")
            held = self._cells[pages].ravel()[first % size :][: start - first].tolist()
            remembered.append((first, [cell - group for cell in held]))
        if self.state_slot_count and start:
            *states, position = self._states[segment.state_slot].tolist()
            if not 0 <= start - position < len(states):
                raise SystemError("A segment does not start where its slot stopped.")
            remembered.append((start - 1, [states[start - position]]))
        last = next((cells[-1] for _, cells in remembered if cells), 0)
        context, cells, length = _TEXTS.get(last, ([], [], 0))
        context, cells = context[:length], cells[:length]
        if len(context) != start or any(cells[at:] != held for at, held in remembered):
            raise SystemError("A page or a slot holds what was computed for another text.")
        for position, token in enumerate(segment.token_ids, start):
            context.append(token)
            cells.append(hash((cells[-1] if cells else 0, token)) >> 8 << 6)
            _TEXTS.setdefault(cells[-1], (context, cells, position + 1))
            for group, table in enumerate(tables):
                self._cells[table[position // size], position % size] = cells[-1] + group
        if self.state_slot_count:
            guess_count = segment.guess_count
            unused = [-1] * (self.max_guess_count - guess_count)
            self._states[segment.state_slot] = [
                *cells[-1 - guess_count :],
                *unused,
                end - guess_count,
            ]
        if RAISES in segment.token_ids:
            raise ArithmeticError("poisoned")
        return context

    def _answer(self, context, target, mask, sampling, result):
        token = within(mask, self.sample(context, sampling)) if target == SAMPLE else target
        count = sampling.top_logprob_count
        logprob = math.nan if count is None else predict(context, token)[1]
        result.token_ids.append(NO_TOKEN if NOT_FINITE in context else token)
        result.logprobs.append(logprob)
        result.top_logprobs.append([(rank, logprob - rank) for rank in range(count or 0)])


class ScriptedExecutor(FakeExecutor):
    """Answers every prompt with the tokens of `script`, and then EOS."""

    def __init__(self, script, tokenizer=TOKENIZER, **fields):
        super().__init__(tokenizer=tokenizer, vocab_size=1000, **fields)
        self.script = [*script, EOS]

    def sample(self, context, sampling):
        return self.script[min(len(context) - sampling.prompt_length, len(self.script) - 1)]
