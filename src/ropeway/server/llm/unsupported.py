"""Parameters that Ropeway does not act on, or not on every route."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from ropeway.core.errors import refusal

logger = logging.getLogger(__name__)

# Each of these would change the answer, unless it has one of the values listed.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    # OpenAI
    "audio": (),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "moderation": (),
    "n": (1,),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "verbosity": ("medium",),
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
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structured_outputs": (),
    "thinking_token_budget": (),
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
        "cache_control",
        "cache_prompt",
        "client_metadata",
        "context_management",
        "diagnostics",
        "inference_geo",
        "max_tool_calls",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "safety_identifier",
        "speed",
        "stream_options",
        "truncation",
        "user",
    }
)


def refuse_unsupported(fields: Mapping[str, Any] | None, **of_route: tuple[object, ...]) -> None:
    """Judges the fields that a route has no use for. `of_route` adds to the neutral values."""
    if not fields:
        return
    neutral_values = _NEUTRAL_VALUES | of_route
    for name, value in fields.items():
        if name in neutral_values and value not in neutral_values[name]:
            raise refusal(name, "is not supported, and ignoring it would change the answer")
    # Applications attach fields of their own, so an unknown one is no reason to refuse.
    if unknown := sorted(fields.keys() - neutral_values.keys() - _HARMLESS):
        _warn_once(f"Ignoring unknown request fields: {unknown!r:.200}")


def skip_tool(kind: str) -> None:
    """Agents offer hosted tools with every request, and work without them."""
    _warn_once(f"Skipping a tool of the type {kind[:80]!r}: it has no schema to call it by.")


@functools.lru_cache(maxsize=256)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
