"""From a Hub id or a folder to an executor that is ready to run."""

import logging
import os
from collections.abc import Callable

from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.machine import open_cpu, usable_memory_bytes
from ropeway.compute.program import Program
from ropeway.compute.step_executor import StepExecutor
from ropeway.models import gpt2, llama
from ropeway.models.checkpoint import Checkpoint
from ropeway.models.generation_config import read_generation_defaults
from ropeway.models.hub import find_model_folder
from ropeway.models.language_model import LanguageModel
from ropeway.models.quantization import load_quantized
from ropeway.models.sizing import Footprint, gigabytes, size_pool
from ropeway.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_FAMILIES: dict[str, Callable[[Checkpoint], Program]] = {"gpt2": gpt2.build, "llama": llama.build}
_DTYPES = ("bfloat16", "float32")
_QUANTIZATIONS = ("int8", "int4")


def load_executor(
    model: str | os.PathLike[str],
    *,
    dtype: str = "bfloat16",
    quantize: str | None = None,
    threads: int | None = None,
    kv_cache_tokens: int | None = None,
    max_model_len: int | None = None,
) -> StepExecutor[LanguageModel]:
    """`dtype` is the format of the KV cache, and of the weights unless they are quantized."""
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be {' or '.join(_DTYPES)}, not {dtype!r}.")
    if quantize not in (None, *_QUANTIZATIONS):
        raise ValueError(f"quantize must be {' or '.join(_QUANTIZATIONS)}, not {quantize!r}.")
    cpu = open_cpu(threads)
    checkpoint = Checkpoint(find_model_folder(model))
    program = checkpoint.config.choice("model_type", _FAMILIES)(checkpoint)
    laid_out = CpuProgram(program, cpu, quantize or dtype, dtype)
    footprint = Footprint(
        laid_out.weight_bytes, laid_out.page_bytes, CpuExecutor.page_tokens, program.max_positions
    )
    page_count, max_model_len = size_pool(
        footprint, usable_memory_bytes(), kv_cache_tokens, max_model_len
    )

    tokenizer = Tokenizer.from_folder(checkpoint.folder)
    defaults = read_generation_defaults(checkpoint, tokenizer.eos_token_id)
    if quantize:
        load_quantized(laid_out, checkpoint, tokenizer, quantize)
    else:
        laid_out.load_weights()

    name = os.fspath(model)
    _log.info(
        "Loaded %s: %s of %s weights, %d threads, %s kernels, KV cache of %d tokens (up to %s), "
        "context of %d tokens",
        name,
        gigabytes(laid_out.weight_bytes),
        quantize or dtype,
        cpu.thread_count,
        cpu.instruction_set,
        page_count * CpuExecutor.page_tokens,
        gigabytes(page_count * laid_out.page_bytes),
        max_model_len,
    )
    language_model = LanguageModel(name, tokenizer, program.vocab_size, max_model_len, defaults)
    return CpuExecutor(language_model, laid_out, page_count)
