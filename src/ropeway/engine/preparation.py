"""Fits a valid request to one model: its tokens, its defaults and its context."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ropeway.core.constraint import Constraint
from ropeway.core.errors import ContextLengthError, InvalidRequestError
from ropeway.core.request import GenerationRequest
from ropeway.models.language_model import LanguageModel

_BANNING_BIAS = -100.0
_DEFAULTED_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_RANDOM_SEEDS = (None, -1)  # Clients of llama.cpp and vLLM send -1 for "any".


def prepare_request(request: GenerationRequest, model: LanguageModel) -> GenerationRequest:
    """Leaves no sampling field None. Preparing a prepared request changes nothing."""
    field, token_ids = _prompt_tokens(request, model)
    if not token_ids:
        raise InvalidRequestError(f"{field} has no tokens.", field)
    room = model.max_model_len - len(token_ids)
    if room < (0 if request.max_tokens == 0 else 1):
        raise ContextLengthError(len(token_ids), model.max_model_len, field)
    _require_known_ids(token_ids, field, model)
    _require_known_ids(request.stop_token_ids, "stop_token_ids", model)
    _require_known_ids(list(request.logit_bias or ()), "logit_bias", model)
    defaults = model.generation_defaults
    max_tokens = defaults.max_tokens if request.max_tokens is None else request.max_tokens
    max_tokens = room if max_tokens is None else min(max_tokens, room)
    min_tokens = request.min_tokens or (0 if request.constraint else defaults.min_tokens)
    unset = [name for name in _DEFAULTED_FIELDS if getattr(request, name) is None]
    return replace(
        request,
        thinking=_thinking(request, token_ids, model),
        prompt=None,
        messages=None,
        tools=None,
        chat_template_kwargs=None,
        add_generation_prompt=None,
        continue_final_message=False,
        prompt_token_ids=list(map(int, token_ids)),
        max_tokens=max_tokens,
        min_tokens=min(min_tokens, max_tokens),
        stop=_stops(request, defaults.stop_strings),
        logit_bias=_biases(request, defaults.banned_token_ids),
        constraint=request.constraint and _compiled(request.constraint, model),
        seed=secrets.randbits(64) if request.seed in _RANDOM_SEEDS else request.seed,
        **{name: getattr(defaults, name) for name in unset},
    )


def _stops(request: GenerationRequest, published: tuple[str, ...]) -> str | Sequence[str]:
    """The publisher's stop strings count as its end tokens do."""
    if not published or request.ignore_eos or request.constraint:
        return request.stop
    return tuple(dict.fromkeys(request.stop_strings + published))


def _biases(request: GenerationRequest, banned_ids: tuple[int, ...]) -> Mapping[int, float] | None:
    if not banned_ids:
        return request.logit_bias
    return {**dict.fromkeys(banned_ids, _BANNING_BIAS), **(request.logit_bias or {})}


def _prompt_tokens(request: GenerationRequest, model: LanguageModel) -> tuple[str, Sequence[int]]:
    if request.prompt is not None:
        return "prompt", model.tokenizer.encode(request.prompt, model.max_model_len)
    if request.messages is not None:
        return "messages", model.tokenizer.encode_chat(
            request.messages,
            model.max_model_len,
            tools=request.tools,
            template_arguments=request.chat_template_kwargs,
            continue_final_message=request.continue_final_message,
            add_generation_prompt=request.add_generation_prompt is not False,
        )
    return "prompt_token_ids", request.prompt_token_ids or ()


def _thinking(request: GenerationRequest, token_ids: Sequence[int], model: LanguageModel) -> str:
    if request.messages is None or not request.stop:
        return request.thinking
    is_continued = request.continue_final_message
    return model.tokenizer.thinking_after(
        token_ids, request.messages, is_continued=is_continued
    ).name


def _compiled(constraint: Constraint, model: LanguageModel) -> Constraint:
    from ropeway.text.grammar.matcher import compile_constraint  # few requests need llguidance

    eos_token_ids = model.generation_defaults.eos_token_ids
    return compile_constraint(constraint, model.tokenizer, model.vocab_size, eos_token_ids)


def _require_known_ids(token_ids: Sequence[int], field: str, model: LanguageModel) -> None:
    for extreme in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= extreme < model.vocab_size:
            raise InvalidRequestError(
                f"{field} has the token id {extreme}, but this model's ids run from 0 to "
                f"{model.vocab_size - 1}.",
                field,
            )
