"""Step executors without a neural network."""

import math
import zlib
from array import array

from ropeway.compute.batch import NO_TOKEN, SAMPLE, StepResult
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
    """Stores tokens in its pages and predicts from what it reads back, so a wrong page shows.

    Like real keys, what is stored depends on all the text before it. `before_step` is called with
    each batch, to block or to raise.
    """

    attention_break_even_tokens = 2000

    def __init__(self, page_count=64, page_tokens=16, *, tokenizer=TOKENIZER, **model_fields):
        self.page_count = page_count
        self.page_tokens = page_tokens
        fields = {
            "vocab_size": VOCAB_SIZE,
            "max_model_len": page_count * page_tokens,
            "generation_defaults": GenerationDefaults(eos_token_ids=(EOS,)),
        }
        self.model = LanguageModel("fake", tokenizer, **fields | model_fields)
        self.pages = [[(0, None)] * page_tokens for _ in range(page_count)]
        self.before_step = lambda batch: None
        self.closed = False

    def step(self, batch):
        self.before_step(batch)
        result = StepResult([], [], [])
        for segment in batch.segments:
            context = self._store(segment)
            first_length = len(context) - len(segment.targets) + 1
            masks = segment.masks or [None] * len(segment.targets)
            for length, row in enumerate(zip(segment.targets, masks, strict=True), first_length):
                self._answer(context[:length], *row, segment.sampling, result)
        return result

    def close(self):
        self.closed = True

    def sample(self, context, sampling):
        return predict(context, sampling.seed + 1000 * sampling.choice)[0]

    def _store(self, segment):
        size = self.page_tokens
        slots = [slot for page in segment.page_ids for slot in self.pages[page]]
        context = [token for token, _ in slots[: segment.start_position]]
        key = 0
        for token, stored_key in slots[: segment.start_position]:
            key = hash((key, token))
            if key != stored_key:
                raise SystemError("A page holds keys computed for another text.")
        for position, token in enumerate(segment.token_ids, segment.start_position):
            key = hash((key, token))
            self.pages[segment.page_ids[position // size]][position % size] = (token, key)
            context.append(token)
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
