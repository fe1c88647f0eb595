"""The options with which a model is loaded. Each is a keyword, a flag and a variable."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from ropeway.core.options import Option, Options

QUANTIZATIONS = ("int8", "int4")
MODELLESS_SPECULATION = ("ngram", "off")


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    """How a model's files become an executor. Every command that loads a model takes these."""

    device: Annotated[
        str,
        Option("Where the model runs. So far, auto is the CPU.", choices=("auto", "cpu", "cuda")),
    ] = "auto"
    dtype: Annotated[str, Option("How the weights are held.", choices=("bfloat16", "float32"))] = (
        "bfloat16"
    )
    """Of adapters too and, by default, of the KV cache, even if the weights are quantized."""
    quantize: Annotated[
        str | None,
        Option(
            "Hold the weights as integers. They are made once, and cached on disk.",
            choices=QUANTIZATIONS,
        ),
    ] = None
    lora: Annotated[
        Mapping[str, str | os.PathLike[str]] | None,
        Option(
            "LoRA adapters: a name for each, and the folder that PEFT saved it in.",
            metavar="NAME=PATH",
        ),
    ] = None
    speculate: Annotated[
        str | os.PathLike[str],
        Option(
            "Guess tokens from the request's own text, or also with a smaller model. It changes "
            "only the speed.",
            metavar="ngram|MODEL|off",
        ),
    ] = "ngram"
    threads: Annotated[
        int | None,
        Option("Compute threads.", least=1, most=1024, unset="the cores this process may use"),
    ] = None
    kv_cache_dtype: Annotated[
        str | None,
        Option(
            "How keys and values are held. int8 takes about half the memory of bfloat16.",
            choices=("bfloat16", "float32", "int8"),
            unset="as --dtype",
        ),
    ] = None
    kv_cache_tokens: Annotated[
        int | None,
        Option(
            "Size of the KV pool that all requests share.", least=2, unset="sized to the memory"
        ),
    ] = None
    max_model_len: Annotated[
        int | None,
        Option(
            "Most tokens in one request, prompt and output together.",
            least=2,
            unset="the model's own",
        ),
    ] = None
    max_image_tokens: Annotated[
        int,
        Option(
            "Images are scaled down to about this many tokens, where the model allows.", least=1
        ),
    ] = 4096

    @property
    def draft_model(self) -> str | os.PathLike[str] | None:
        """The model that `speculate` names, if it names one."""
        return None if self.speculate in MODELLESS_SPECULATION else self.speculate
