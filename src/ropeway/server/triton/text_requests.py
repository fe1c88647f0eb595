"""A language model's inputs and outputs on Triton's protocol, named as in its vLLM backend."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from google.protobuf import text_format

from ropeway.core.errors import InvalidRequestError
from ropeway.core.request import NUMBER_RANGES, GenerationRequest
from ropeway.core.results import GenerationResult
from ropeway.core.sampling import SAMPLING_FIELDS
from ropeway.server.access import ANYONE, Caller
from ropeway.server.llm.bodies import (
    MAX_CACHE_NAME_LENGTH,
    MAX_STOP_STRING_LENGTH,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKEN_IDS,
)
from ropeway.server.triton.http.exchange import parse_object
from ropeway.tensor_models.config.messages import Message, ModelConfig
from ropeway.tensor_models.request import Request, class_of
from ropeway.tensor_models.tensors import Tensor, Tensors, join_strings, split_strings

_CONFIG = """
backend: "ropeway"
model_transaction_policy { decoupled: true }
input [
  { name: "text_input" data_type: TYPE_STRING dims: 1 },
  { name: "sampling_parameters" data_type: TYPE_STRING dims: 1 optional: true },
  { name: "stop" data_type: TYPE_STRING dims: -1 optional: true },
  { name: "stream" data_type: TYPE_BOOL dims: 1 optional: true },
  { name: "exclude_input_in_output" data_type: TYPE_BOOL dims: 1 optional: true }
]
output [
  { name: "text_output" data_type: TYPE_STRING dims: 1 },
  { name: "finish_reason" data_type: TYPE_STRING dims: 1 },
  { name: "num_input_tokens" data_type: TYPE_UINT32 dims: 1 },
  { name: "num_cached_tokens" data_type: TYPE_UINT32 dims: 1 },
  { name: "num_output_tokens" data_type: TYPE_UINT32 dims: 1 },
  { name: "system_fingerprint" data_type: TYPE_STRING dims: 1 },
  { name: "seed" data_type: TYPE_UINT64 dims: 1 }
]
"""
_NUMBERS = ("max_tokens", "min_tokens", "seed", *SAMPLING_FIELDS)
_SAMPLING = {*_NUMBERS, "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "cache_salt"}
_MAX_SAMPLING_BYTES = 1 << 20
_MAX_ITEMS = {"stop": MAX_STOP_STRINGS, "stop_token_ids": MAX_STOP_TOKEN_IDS}
_MAX_CHARACTERS = {"stop": MAX_STOP_STRING_LENGTH, "cache_salt": MAX_CACHE_NAME_LENGTH}


def text_config(name: str, max_idle_s: float) -> Message:
    config = text_format.Parse(_CONFIG, ModelConfig(name=name))
    config.sequence_batching.max_sequence_idle_microseconds = round(max_idle_s * 1e6)
    return config


@dataclass(frozen=True, slots=True)
class TextRequest:
    generation: GenerationRequest | None
    """None for an END with no text, which only closes its sequence."""
    streams: bool
    echo: str
    """What the output is to begin with."""


def read_text_request(request: Request, callers: Mapping[str | None, Caller]) -> TextRequest:
    inputs, given = request.inputs, dict(request.parameters)
    if "sampling_parameters" in inputs:
        (data,) = split_strings(inputs["sampling_parameters"][2])
        if len(data) > _MAX_SAMPLING_BYTES:
            raise InvalidRequestError("sampling_parameters is over 1 MiB", "sampling_parameters")
        given |= parse_object(data or b"{}")
    if "stop" in inputs:
        given["stop"] = _texts(inputs, "stop")
    streams = _switch(inputs, given, "stream", default=bool(request.streams))
    excludes_input = _switch(inputs, given, "exclude_input_in_output", default=True)
    if unknown := given.keys() - _SAMPLING:
        raise InvalidRequestError(
            f"'{min(unknown):.100}' is not one of the sampling parameters, which are "
            f"{', '.join(sorted(_SAMPLING))}",
            min(unknown),
        )
    (text,) = _texts(inputs, "text_input")
    if not text and request.end:
        return TextRequest(None, False, "")
    if not text:
        raise InvalidRequestError("text_input is empty", "text_input")
    sampling = {name: _value(name, value) for name, value in given.items() if value is not None}
    generation = GenerationRequest(text, priority=class_of(request.priority), **sampling)
    generation.validate()
    return TextRequest(
        callers.get(request.caller, ANYONE).own(generation),
        streams and request.streams is not False,
        "" if excludes_input else text,
    )


def text_outputs(text: str, result: GenerationResult | None = None) -> Tensors:
    """The last response has the `result`."""
    outputs = {"text_output": _text_tensor(text)}
    if result:
        usage = result.usage
        outputs |= {
            "finish_reason": _text_tensor(result.finish_reason),
            "num_input_tokens": _count_tensor(usage.prompt_tokens),
            "num_cached_tokens": _count_tensor(usage.cached_tokens),
            "num_output_tokens": _count_tensor(usage.completion_tokens),
        }
        if result.system_fingerprint:
            outputs["system_fingerprint"] = _text_tensor(result.system_fingerprint)
        if result.seed is not None:
            outputs["seed"] = "UINT64", (1,), (result.seed % 2**64).to_bytes(8, "little")
    return outputs


def _texts(inputs: Tensors, name: str) -> list[str]:
    try:
        return [item.decode() for item in split_strings(inputs[name][2])]
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"{name} is not UTF-8 text: {error}", name) from None


def _switch(inputs: Tensors, given: dict[str, Any], name: str, *, default: bool) -> bool:
    value = given.pop(name, default)
    if not isinstance(value, bool):
        raise InvalidRequestError(f"{name} must be true or false", name)
    return any(inputs[name][2]) if name in inputs else value


def _value(name: str, value: Any) -> Any:
    """Triton's sample clients send numbers as strings."""
    if name in _NUMBERS and isinstance(value, str):
        with suppress(ValueError):
            return NUMBER_RANGES[name].kind(value)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, list | dict) for item in items):
        raise InvalidRequestError(f"{name} must not hold an object or a nested list", name)
    if (most := _MAX_ITEMS.get(name)) and len(items) > most:
        raise InvalidRequestError(f"{name} must have at most {most} items", name)
    longest = max((len(item) for item in items if isinstance(item, str)), default=0)
    if (most := _MAX_CHARACTERS.get(name)) and longest > most:
        raise InvalidRequestError(f"{name} must have at most {most} characters", name)
    return value


def _text_tensor(text: str) -> Tensor:
    return "BYTES", (1,), join_strings([text])


def _count_tensor(count: int) -> Tensor:
    return "UINT32", (1,), count.to_bytes(4, "little")
