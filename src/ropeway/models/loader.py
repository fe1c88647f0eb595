"""From a Hub id, a folder or a GGUF file to an executor that is ready to run."""

import logging
import os
from collections.abc import Iterator

from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.machine import open_cpu, usable_memory_bytes
from ropeway.compute.step_executor import StepExecutor
from ropeway.models.checkpoint import Checkpoint
from ropeway.models.fingerprint import deferred_fingerprint, deferred_identity
from ropeway.models.generation_config import read_generation_defaults
from ropeway.models.language_model import LanguageModel
from ropeway.models.opening import open_checkpoint
from ropeway.models.quantization import calibration_samples, load_quantized
from ropeway.models.registry import record_program
from ropeway.models.sizing import Footprint, count_state_slots, gigabytes, require_room, size_pool

_log = logging.getLogger(__name__)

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
    checkpoint = open_checkpoint(model, quantize)
    program = record_program(checkpoint, max_model_len)
    laid_out = CpuProgram(program, cpu, quantize or dtype, dtype)
    footprint = Footprint(
        laid_out.weight_bytes,
        laid_out.page_bytes,
        CpuExecutor.page_tokens,
        program.max_positions,
        len(laid_out.cache_windows),
        laid_out.state_slot_bytes,
    )
    memory_bytes = usable_memory_bytes()
    require_room(footprint, memory_bytes, _smaller_formats(checkpoint, laid_out))
    slot_count = count_state_slots(footprint, memory_bytes)
    page_count, max_model_len = size_pool(footprint, memory_bytes, kv_cache_tokens, max_model_len)

    tokenizer = checkpoint.read_tokenizer()
    defaults = read_generation_defaults(checkpoint, tokenizer.eos_token_id, program.vocab_size)
    samples = calibration_samples(program, tokenizer) if quantize else []
    if quantize:
        load_quantized(laid_out, checkpoint, samples, quantize)
    else:
        laid_out.load_weights()

    name = os.fspath(model)
    _log.info(
        "Loaded %s: %s of %s weights, %d threads, %s kernels, %s, context of %d tokens",
        name,
        gigabytes(laid_out.weight_bytes),
        "/".join(checkpoint.block_types) if laid_out.is_grouped else quantize or dtype,
        cpu.thread_count,
        cpu.instruction_set,
        footprint.describe_pools(page_count, slot_count),
        max_model_len,
    )
    fingerprint = deferred_fingerprint(checkpoint, laid_out, [dtype, quantize, samples])
    identity = deferred_identity(checkpoint)
    language_model = LanguageModel(
        name, tokenizer, program.vocab_size, max_model_len, defaults, fingerprint, identity
    )
    return CpuExecutor(language_model, laid_out, page_count, slot_count)


def _smaller_formats(checkpoint: Checkpoint, laid_out: CpuProgram) -> Iterator[tuple[str, int]]:
    flags = {"bfloat16": "--dtype bfloat16"}
    if not checkpoint.block_types:
        flags |= {name: f"--quantize {name}" for name in _QUANTIZATIONS}
    for weight_format, flag in flags.items():
        other = CpuProgram(laid_out.program, laid_out.cpu, weight_format, "bfloat16")
        if other.weight_bytes < laid_out.weight_bytes:
            yield flag, other.weight_bytes
