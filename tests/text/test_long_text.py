"""A long text gets the ids that it gets whole, and holds up no other thread."""

import random
import sys
import threading
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from ropeway.text import long_text
from tests.support.tokenizers import byte_level_tokenizer

PROSE = (Path(__file__).parents[1] / "data/prose.txt").read_text("utf-8")[:20_000]
RUNS = ["a", "ab", " ", "\n", "7", "123", "é", "語", "😀", " a", "<s>", "=", "e\u0301"]


def trained(kind):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    if kind == "byte-level":
        tokenizer.normalizer = normalizers.NFC()
        words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)|\s+|\S"), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "<unk>"])
    tokenizer.train_from_iterator(PROSE.splitlines() + [run * 16 for run in RUNS] * 20, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <s> <s>", special_tokens=[("<s>", 0)]
    )
    return tokenizer


class Watched:
    def __init__(self, tokenizer):
        self.tokenizer, self.encode, self.longest = tokenizer, tokenizer.encode, 0

    def encode_batch_fast(self, texts, **options):
        self.longest = max(self.longest, *map(len, texts))
        return self.tokenizer.encode_batch_fast(texts, **options)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_the_ids_are_those_of_the_whole_text_and_no_call_is_long(kind, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARACTERS", 2400)
    monkeypatch.setattr(long_text, "_OVERLAP_CHARACTERS", 640)  # 20 of the longest tokens
    tokenizer, rng = trained(kind), random.Random(0)
    parts = [*RUNS, *PROSE.split()[:20]]
    texts = [PROSE, *(run * 7001 for run in RUNS)]
    texts += ["".join(rng.choice(parts) * rng.randrange(99) for _ in range(99)) for _ in range(9)]
    for number, text in enumerate(texts):
        watched, special = Watched(tokenizer), number % 2 == 0
        ids = long_text.encode_ids(watched, text, add_special_tokens=special)
        assert ids == tokenizer.encode(text, add_special_tokens=special).ids, text[:9]
        assert watched.longest <= 4800, text[:9]


def test_other_threads_run_while_ids_are_decoded():
    tokenizer, interval_s = byte_level_tokenizer(), sys.getswitchinterval()
    token_ids, may_end = tokenizer.encode(PROSE), threading.Event()
    other = threading.Thread(target=may_end.wait)
    sys.setswitchinterval(600)  # Now only a call that releases the GIL lets it run.
    try:
        other.start()
        may_end.set()
        assert any(tokenizer.decode(token_ids) and not other.is_alive() for _ in range(2000))
    finally:
        sys.setswitchinterval(interval_s)
