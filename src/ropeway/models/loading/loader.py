"""From a Hub id, a folder or a GGUF file to an executor that is ready to run."""

import logging
import os
import sys
from collections.abc import Iterator

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.machine import open_cpu
from ropeway.compute.cpu.memory_budget import PROCESS_MEMORY, MemoryBudget
from ropeway.compute.step_executor import StepExecutor
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.registry import record_program
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.description import describe
from ropeway.models.loading.devices import DEVICES, choose_device
from ropeway.models.loading.opening import open_checkpoint
from ropeway.models.loading.quantization import calibration_samples, load_quantized
from ropeway.models.loading.sizing import (
    Footprint,
    MemoryShortageError,
    count_state_slots,
    gigabytes,
    require_room,
    size_pool,
)

_log = logging.getLogger(__name__)

_DTYPES = ("bfloat16", "float32")
_QUANTIZATIONS = ("int8", "int4")
CPU_DRAFT_DTYPE, CPU_DRAFT_QUANTIZATION = "bfloat16", "int4"


def load_executor(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    dtype: str = "bfloat16",
    quantize: str | None = None,
    threads: int | None = None,
    kv_cache_tokens: int | None = None,
    max_model_len: int | None = None,
    draft: str | os.PathLike[str] | None = None,
    budget: MemoryBudget = PROCESS_MEMORY,
) -> StepExecutor[LanguageModel]:
    """`dtype` is the format of the KV cache, and of the weights unless they are quantized.

    Room is left for `draft`, a model that is to be loaded next with a pool of as many tokens.
    """
    if device not in DEVICES:
        raise ValueError(f"device must be one of {', '.join(DEVICES)}, not {device!r}.")
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be {' or '.join(_DTYPES)}, not {dtype!r}.")
    if quantize not in (None, *_QUANTIZATIONS):
        raise ValueError(f"quantize must be {' or '.join(_QUANTIZATIONS)}, not {quantize!r}.")
    cpu = open_cpu(threads)
    checkpoint = open_checkpoint(model, quantize)
    program = record_program(checkpoint)
    name = os.fspath(model)
    if choose_device(device, checkpoint, program, dtype, quantize) == "cuda":
        from ropeway.models.loading.cuda_loader import load_on_gpu

        pool_share = 0.4 if draft else 0.9
        sizes = kv_cache_tokens, max_model_len, pool_share
        return load_on_gpu(name, checkpoint, program, dtype, *sizes)

    laid_out = CpuProgram(program, cpu, quantize or dtype, dtype)
    footprint = joint = _footprint(laid_out)
    if draft and not footprint.state_slot_bytes:  # A recurrent model takes no guesses.
        joint = footprint.with_draft(_draft_footprint(draft, cpu))
    with budget.reserving() as (reservation, free_bytes):
        try:
            require_room(footprint, free_bytes, _smaller_formats(checkpoint, laid_out))
            require_room(joint, free_bytes, [("--speculate ngram", footprint.weight_bytes)])
            page_count, max_model_len = size_pool(joint, free_bytes, kv_cache_tokens, max_model_len)
        except MemoryShortageError as error:
            raise ModelLoadError(f"{error}{_other_claims(budget)}") from None
        slot_count = count_state_slots(joint, free_bytes)
        reservation.byte_count = footprint.total_bytes(page_count, slot_count)

    try:
        tokenizer = checkpoint.read_tokenizer()
        samples = calibration_samples(program, tokenizer) if quantize else []
        arithmetic = [dtype, quantize, samples, cpu.instruction_set, _native.KERNEL_VERSION]
        language_model = describe(name, checkpoint, program, tokenizer, max_model_len, arithmetic)
        if quantize:
            load_quantized(laid_out, checkpoint, samples, quantize)
        else:
            laid_out.load_weights()
    except BaseException:
        reservation.release()  # The traceback keeps it alive, perhaps during a second try.
        raise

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
    return CpuExecutor(language_model, laid_out, page_count, slot_count, reservation)


def _footprint(laid_out: CpuProgram) -> Footprint:
    return Footprint(
        laid_out.weight_bytes,
        laid_out.page_bytes,
        CpuExecutor.page_tokens,
        laid_out.program.max_positions,
        len(laid_out.cache_windows),
        laid_out.state_slot_bytes,
    )


def _draft_footprint(draft: str | os.PathLike[str], cpu: _native.Cpu) -> Footprint:
    program = record_program(open_checkpoint(draft, CPU_DRAFT_QUANTIZATION))
    return _footprint(CpuProgram(program, cpu, CPU_DRAFT_QUANTIZATION, CPU_DRAFT_DTYPE))


def _other_claims(budget: MemoryBudget) -> str:
    """Why less is free than the machine has, as sentences to add to an error."""
    claims = ""
    if reserved_bytes := budget.reserved_bytes:
        claims += (
            f" Other models in this process have reserved {gigabytes(reserved_bytes)}: close them, "
            "or give them a lower kv_cache_tokens."
        )
    if budget.limit_bytes < sys.maxsize:
        claims += f" Each replica's share of this machine is {gigabytes(budget.limit_bytes)}."
    return claims


def _smaller_formats(checkpoint: Checkpoint, laid_out: CpuProgram) -> Iterator[tuple[str, int]]:
    flags = {"bfloat16": "--dtype bfloat16"}
    if not checkpoint.block_types:
        flags |= {name: f"--quantize {name}" for name in _QUANTIZATIONS}
    for weight_format, flag in flags.items():
        other = CpuProgram(laid_out.program, laid_out.cpu, weight_format, "bfloat16")
        if other.weight_bytes < laid_out.weight_bytes:
            yield flag, other.weight_bytes
