"""Flags that several commands share."""

import json
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, BadParameter, Option


class DeviceKind(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class WeightType(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"


class Quantization(StrEnum):
    INT8 = "int8"
    INT4 = "int4"


_LEAST_SIZE_BYTES = 1_000_000  # Less is a forgotten unit.

MODEL_HELP = "A Hugging Face model id, a folder, a GGUF file, or REPO:QUANT for one on the Hub."
Model = Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)]
Device = Annotated[DeviceKind, Option(help="Where the model runs. So far, auto is the CPU.")]
Dtype = Annotated[WeightType, Option(help="How the weights are held.")]
Quantize = Annotated[
    Quantization | None,
    Option(help="Hold the weights as integers. They are made once, and cached on disk."),
]
Speculate = Annotated[
    str,
    Option(
        metavar="ngram|MODEL|off",
        help="Guess tokens from the request's own text, or also with a smaller model. It "
        "changes only the speed.",
    ),
]
Threads = Annotated[
    int | None,
    Option(min=1, max=1024, help="Compute threads.", show_default="the cores this process may use"),
]
KvCacheTokens = Annotated[
    int | None,
    Option(
        min=2,
        help="Size of the KV pool that all requests share.",
        show_default="sized to the memory",
    ),
]
MaxModelLen = Annotated[
    int | None,
    Option(
        min=2,
        help="Most tokens in one request, prompt and output together.",
        show_default="the model's own",
    ),
]
TemplateArguments = Annotated[
    str | None,
    Option(metavar="JSON", help='For the chat template, such as {"enable_thinking": false}.'),
]

System = Annotated[str | None, Option(help="A system message.")]
MaxTokens = Annotated[int | None, Option(min=1, help="Most tokens in an answer.")]
Temperature = Annotated[
    float | None,
    Option(min=0, help="0 always takes the likeliest token."),
]
TopP = Annotated[
    float | None,
    Option(min=0, max=1, help="Sample among the likeliest tokens that add up to this probability."),
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]


def parse_size(text: str) -> int:
    """Bytes, from such as 500MB or 10GiB."""
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size_bytes = 0
    if size_bytes < _LEAST_SIZE_BYTES:
        raise BadParameter(f"{text!r} must be a size of at least 1MB, such as 500MB or 10GiB.")
    return size_bytes


def parse_template_arguments(text: str | None) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise BadParameter("--default-chat-template-kwargs must be a JSON object.")
    return arguments
