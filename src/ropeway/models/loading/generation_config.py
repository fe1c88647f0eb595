"""Reads the publisher's generation settings."""

from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.models.checkpoint.config import Config
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.language_model import GenerationDefaults

# What transformers would apply and Ropeway cannot, each with the value at which it does nothing.
_NEUTRAL_FIELDS: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "top_h")),
    **dict.fromkeys(("exponential_decay_length_penalty", "dola_layers", "watermarking_config")),
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "token_healing": False,
}


def read_generation_defaults(
    checkpoint: Checkpoint, tokenizer_eos: int | None, vocab_size: int
) -> GenerationDefaults:
    config = checkpoint.read_generation_config()
    config.refuse_unless_neutral(_NEUTRAL_FIELDS)
    if config.size("min_length", 0, minimum=0) > 1:  # It counts the prompt, which has a token.
        raise config.refusal("min_length", "Ropeway supports only min_new_tokens")
    listed = config.fields.get("eos_token_id")
    eos_ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer_eos]
    if not all(token_id is None or type(token_id) is int for token_id in eos_ids):
        raise config.refusal("eos_token_id", "must be a token id or a list of them")
    # Configs hold placeholders such as -1, and a tokenizer may have more tokens than its model.
    known_ids = [id_ for id_ in eos_ids if id_ is not None and 0 <= id_ < vocab_size]
    return GenerationDefaults(
        eos_token_ids=tuple(dict.fromkeys(known_ids)),
        sampling=_sampling(config),
        max_tokens=config.size("max_new_tokens") if "max_new_tokens" in config else None,
        min_tokens=config.size("min_new_tokens", 0, minimum=0),
        stop_strings=_stop_strings(config),
        banned_token_ids=tuple(id_ for id_ in _banned_ids(config) if 0 <= id_ < vocab_size),
    )


def _sampling(config: Config) -> dict[str, float]:
    names = [name for name, declared in SAMPLING_FIELDS.items() if declared.in_checkpoint]
    sampling = {name: config.fields[name] for name in names if name in config}
    if not config.flag("do_sample", True):
        sampling["temperature"] = 0.0
    for name, value in sampling.items():
        if not (allowed := SAMPLING_FIELDS[name].range).holds(value):
            raise config.refusal(name, f"must be {allowed.words}")
    return sampling


def _stop_strings(config: Config) -> tuple[str, ...]:
    listed = config.fields.get("stop_strings") or []
    texts = listed if isinstance(listed, list) else [listed]
    if not all(isinstance(text, str) and text for text in texts):
        raise config.refusal("stop_strings", "must be a string or a list of them, none empty")
    return tuple(texts)


def _banned_ids(config: Config) -> list[int]:
    suppressed = config.fields.get("suppress_tokens") or []
    if not _is_id_list(suppressed):
        raise config.refusal("suppress_tokens", "must be a list of token ids")
    words = config.fields.get("bad_words_ids") or []
    if not isinstance(words, list) or not all(_is_id_list(w) and len(w) == 1 for w in words):
        raise config.refusal("bad_words_ids", "Ropeway supports only words of one token")
    return [*suppressed, *(word[0] for word in words)]


def _is_id_list(value: object) -> bool:
    return isinstance(value, list) and all(type(id_) is int for id_ in value)
