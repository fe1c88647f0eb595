"""Small real tokenizers, built in code."""

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from ropeway.chat.conversation import Conversation
from ropeway.chat.prompt import ChatEncoder
from ropeway.text.tokenizer import Tokenizer

CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WORDS = ["one", "two", "three", "four", "five", "red", "green", "blue", "pink", "hello", "world"]


def byte_level_backend():
    """Ids 0 to 2 are special. Each of WORDS is one token; other text is mostly one per byte."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    return backend


def byte_level_tokenizer(chat_template=CHATML_TEMPLATE):
    """In GPT-2's style. It adds no BOS; its EOS is id 2."""
    return Tokenizer(byte_level_backend(), {"eos_token": "<|im_end|>"}, chat_template)


def sentencepiece_backend():
    """Laid out as Llama 2's `tokenizer.json`. Each of WORDS is one token, with its space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += "▁abcdefghijklmnopqrstuvwxyz"
    prefixes = dict.fromkeys(f"▁{word[: n + 1]}" for word in WORDS for n in range(len(word)))
    vocab = {piece: token_id for token_id, piece in enumerate([*pieces, *prefixes])}
    merges = [(prefix[:-1], prefix[-1]) for prefix in prefixes]
    backend = tokenizers.Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(content=" ", left=1),
        ]
    )
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def sentencepiece_tokenizer(chat_template=None):
    """In Llama 2's style. `encode` adds a BOS, id 1; its EOS is id 2."""
    special_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return Tokenizer(sentencepiece_backend(), special_tokens, chat_template)


def encode_chat(tokenizer, messages, *, tools=None, **options):
    """The ids that the library gives these messages."""
    chat = Conversation(messages=messages, verbatim_tools=tools or (), **options)
    return ChatEncoder(tokenizer).encode(chat)[0]
