"""Parameters of OpenAI's API and of other servers that Ropeway does not act on."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from ropeway.core.errors import InvalidRequestError

logger = logging.getLogger(__name__)

# Each of these would change the answer, unless it has one of the values listed.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # OpenAI
    "audio": (),
    "best_of": (1,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "verbosity": ("medium",),
    "web_search_options": (),
    # vLLM
    "add_generation_prompt": (True,),
    "add_special_tokens": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "echo": (False,),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "min_tokens": (0,),
    "prompt_embeds": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "skip_special_tokens": (True,),
    "structured_outputs": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    # llama.cpp
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar": ("",),
    "json_schema": (),
    "mirostat": (0,),
    "n_predict": (-1,),
    "repeat_penalty": (1,),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

# These concern bookkeeping or speed, never the answer.
_HARMLESS = frozenset(
    {
        "cache_prompt",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)


def refuse_unsupported(fields: Mapping[str, Any]) -> None:
    """Judges the fields that a route has no use for."""
    for name, value in fields.items():
        if name in _NEUTRAL_VALUES and value not in _NEUTRAL_VALUES[name]:
            raise InvalidRequestError(
                f"`{name}` is not supported, and ignoring it would change the answer.", name
            )
    # Applications attach fields of their own, so an unknown one is no reason to refuse.
    if unknown := sorted(fields.keys() - _NEUTRAL_VALUES.keys() - _HARMLESS):
        _warn_once(repr(unknown)[:200])


@functools.lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("Ignoring unknown request fields: %s", names)
