"""From a Hub id, a folder or a GGUF file to an executor that is ready to run."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ropeway.compute.cpu import _native
from ropeway.compute.cpu.device import DEVICE, ThreadPool
from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.machine import choose_instruction_set, default_thread_count
from ropeway.compute.cpu.memory_budget import MemoryBudget
from ropeway.compute.cpu.numerics import numerics
from ropeway.compute.program import Program
from ropeway.compute.step_executor import StepExecutor
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.registry import record_program
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.adapters import load_adapters
from ropeway.models.loading.description import describe, digesting
from ropeway.models.loading.devices import choose_device
from ropeway.models.loading.opening import open_checkpoint
from ropeway.models.loading.options import QUANTIZATIONS, LoadOptions
from ropeway.models.loading.packed_copy import load_packed
from ropeway.models.loading.quantization import calibration_samples, load_quantized
from ropeway.models.loading.quantized_copy import split_copy_name
from ropeway.models.loading.sizing import (
    Footprint,
    MemoryShortageError,
    count_state_slots,
    gigabytes,
    require_room,
    size_pool,
)
from ropeway.models.loading.tokenizer_cache import read_tokenizer
from ropeway.models.loading.vision import lazy_tower, read_image_processor

_log = logging.getLogger(__name__)

_CPU_DRAFT_DTYPE, _CPU_DRAFT_QUANTIZATION = "bfloat16", "int4"


def load_executor(
    model: str | os.PathLike[str], options: LoadOptions | None = None, **changes: Any
) -> StepExecutor[LanguageModel]:
    """Loads a model with `options`, of which `changes` replace some. Leaves room for its draft."""
    return _load(model, replace(options or LoadOptions(), **changes))


def load_draft(
    target: StepExecutor[LanguageModel], options: LoadOptions
) -> StepExecutor[LanguageModel]:
    """Loads the draft model of a target that has these options, with a pool of as many tokens."""
    is_on_cpu = target.device == "cpu"
    group_count = len(target.cache_windows)
    pool_tokens = target.page_count // group_count * target.page_tokens if group_count else None
    draft_options = LoadOptions(
        device=target.device,
        dtype=_CPU_DRAFT_DTYPE if is_on_cpu else options.dtype,
        quantize=_CPU_DRAFT_QUANTIZATION if is_on_cpu else None,
        threads=options.threads,
        kv_cache_tokens=pool_tokens or target.model.max_model_len,
    )
    return _load(options.speculate, draft_options, has_default_pool=not options.kv_cache_tokens)


def needed_checkpoints(
    model: str | os.PathLike[str], options: LoadOptions
) -> list[tuple[str | os.PathLike[str], str | None]]:
    """The model and its draft, if it has one, each with its `quantize`."""
    draft_format = None if options.device == "cuda" else _CPU_DRAFT_QUANTIZATION
    drafts = [(options.draft_model, draft_format)] if options.draft_model else []
    return [(model, options.quantize), *drafts]


class Fit(NamedTuple):
    """How a model would fit into this process."""

    max_model_len: int | None
    """The context that it would have with no other model loaded."""
    has_room: bool
    """For that context, beside the models that are loaded and with all their pools full."""


def measure_fit(model: str | os.PathLike[str], options: LoadOptions) -> Fit:
    """Reads no matrix of the base. Raises `ModelLoadError` if it could not be loaded even alone."""
    options = replace(options, quantize=split_copy_name(model, options.quantize)[1])
    checkpoint = open_checkpoint(model, options.quantize, options=options)
    program = record_program(checkpoint)
    if choose_device(checkpoint, program, options) == "cuda":
        return Fit(options.max_model_len, has_room=True)  # Only a load finds out.
    cpu = _native.Cpu(choose_instruction_set(), 1)
    laid_out = _lay_out(program, cpu, options)
    load_adapters(laid_out, options.lora or {})
    _, joint = _footprints(laid_out, options)
    with DEVICE.memory.reserving() as (_, _, unclaimed_bytes):
        capacity_bytes = DEVICE.memory.capacity_bytes
    require_room(joint, capacity_bytes, _smaller_formats(checkpoint, laid_out))
    _, context = size_pool(joint, capacity_bytes, options.kv_cache_tokens, options.max_model_len)
    try:
        require_room(joint, unclaimed_bytes, ())
        size_pool(joint, unclaimed_bytes, options.kv_cache_tokens, context)
    except MemoryShortageError:
        return Fit(context, has_room=False)
    return Fit(context, has_room=True)


def _load(
    model: str | os.PathLike[str], options: LoadOptions, *, has_default_pool: bool = False
) -> StepExecutor[LanguageModel]:
    instruction_set = choose_instruction_set()
    options = replace(options, quantize=split_copy_name(model, options.quantize)[1])
    checkpoint = open_checkpoint(model, options.quantize, options=options)
    program = record_program(checkpoint)
    name = os.fspath(model)
    with digesting(checkpoint) as identity:
        if choose_device(checkpoint, program, options) == "cuda":
            from ropeway.models.loading.cuda_loader import load_on_gpu

            return load_on_gpu(name, checkpoint, identity, program, options)
        is_pool_firm = options.kv_cache_tokens is not None and not has_default_pool
        pool = DEVICE.acquire_pool(instruction_set, options.threads or default_thread_count())
        try:
            return _load_on_cpu(name, checkpoint, identity, program, options, pool, is_pool_firm)
        finally:
            pool.in_use.release()


def _load_on_cpu(
    name: str,
    checkpoint: Checkpoint,
    identity: Callable[[], bytes],
    program: Program,
    options: LoadOptions,
    pool: ThreadPool,
    is_pool_firm: bool,
) -> CpuExecutor[LanguageModel]:
    cpu, dtype, quantize = pool.cpu, options.dtype, options.quantize
    laid_out = _lay_out(program, cpu, options)
    adapters = load_adapters(laid_out, options.lora or {})
    footprint, joint = _footprints(laid_out, options)
    with DEVICE.memory.reserving() as (reservation, free_bytes, unclaimed_bytes):
        claimed_bytes = free_bytes - unclaimed_bytes
        try:
            require_room(footprint, free_bytes, _smaller_formats(checkpoint, laid_out))
            require_room(joint, free_bytes, [("--speculate ngram", footprint.weight_bytes)])
            sizes = options.kv_cache_tokens, options.max_model_len
            page_count, max_model_len = size_pool(
                joint, free_bytes, *sizes, claimed_bytes=claimed_bytes
            )
        except MemoryShortageError as error:
            raise MemoryShortageError(f"{error}{_other_claims(DEVICE.memory)}") from None
        slot_count = count_state_slots(joint, free_bytes, claimed_bytes)
        total_bytes = footprint.total_bytes(page_count, slot_count)
        reservation.firm_bytes = footprint.total_bytes(page_count if is_pool_firm else 0, 0)
        reservation.default_bytes = total_bytes - reservation.firm_bytes
    if total_bytes - footprint.weight_bytes > footprint.spare_bytes(unclaimed_bytes):
        _log.warning(
            "The KV pools in this process would not fit if all were full. Give each model a "
            "kv_cache_tokens to be sure that they do."
        )

    try:
        tokenizer = read_tokenizer(checkpoint)
        samples = calibration_samples(program, tokenizer, quantize) if quantize else []
        kernels = numerics(program, quantize or dtype, cpu.instruction_set)
        arithmetic = [dtype, quantize, laid_out.kv_format.name, samples, kernels]
        language_model = describe(
            name, checkpoint, identity, program, tokenizer, max_model_len, arithmetic
        )
        processor = None if program.pools else read_image_processor(checkpoint, tokenizer, options)
        language_model = replace(language_model, adapters=adapters, image_processor=processor)
        if quantize:
            load_quantized(laid_out, language_model, checkpoint, samples, quantize)
        else:
            load_packed(laid_out, name, checkpoint, dtype)
    except BaseException:
        reservation.release()  # The traceback keeps it alive, perhaps during a second try.
        raise

    _log.info(
        "Loaded %s: %s of %s weights, %d threads, %s kernels, %s, context of %d tokens",
        name,
        gigabytes(laid_out.weight_bytes),
        (laid_out.is_grouped and "/".join(checkpoint.block_types)) or quantize or dtype,
        cpu.thread_count,
        cpu.instruction_set,
        footprint.describe_pools(page_count, slot_count),
        max_model_len,
    )
    tower = lazy_tower(checkpoint, processor, cpu, options) if processor else None
    return CpuExecutor(language_model, laid_out, page_count, slot_count, reservation, pool, tower)


def _lay_out(program: Program, cpu: _native.Cpu, options: LoadOptions) -> CpuProgram:
    # An embedder or a reranker would lose accuracy, and has no conversations to make room for.
    kv_format = None if program.pools else options.kv_cache_dtype
    return CpuProgram(program, cpu, options.quantize or options.dtype, options.dtype, kv_format)


def _footprints(laid_out: CpuProgram, options: LoadOptions) -> tuple[Footprint, Footprint]:
    """Of the model, and of the model together with its draft."""
    footprint = _footprint(laid_out)
    if options.draft_model:
        return footprint, footprint.with_draft(_draft_footprint(options.draft_model, laid_out.cpu))
    return footprint, footprint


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
    program = record_program(open_checkpoint(draft, _CPU_DRAFT_QUANTIZATION))
    return _footprint(CpuProgram(program, cpu, _CPU_DRAFT_QUANTIZATION, _CPU_DRAFT_DTYPE))


def _other_claims(budget: MemoryBudget) -> str:
    """Why less is free than the machine has, as sentences to add to an error."""
    claims = ""
    if reserved_bytes := budget.firm_bytes:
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
        flags |= {name: f"--quantize {name}" for name in QUANTIZATIONS}
    for weight_format, flag in flags.items():
        other = CpuProgram(laid_out.program, laid_out.cpu, weight_format, "bfloat16")
        if other.weight_bytes < laid_out.weight_bytes:
            yield flag, other.weight_bytes
