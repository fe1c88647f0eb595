"""Puts a recorded program on the GPU, and gives its KV pool the memory that is left."""

import logging
from collections.abc import Callable
from dataclasses import replace
from math import inf

import torch

from ropeway.compute.cache_groups import group_caches
from ropeway.compute.cuda.device import Gpu
from ropeway.compute.cuda.executor import CudaExecutor
from ropeway.compute.cuda.forward import Forward, lay_out_page
from ropeway.compute.cuda.weights import weight_bytes
from ropeway.compute.program import Program
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.language_model import LanguageModel
from ropeway.models.loading.description import describe
from ropeway.models.loading.options import LoadOptions
from ropeway.models.loading.sizing import Footprint, PoolDefault, gigabytes, require_room, size_pool

_log = logging.getLogger(__name__)

_MAX_POOL_CONTEXTS = 1024  # A tiny model would otherwise get millions of pages.


def load_on_gpu(
    name: str,
    checkpoint: Checkpoint,
    identity: Callable[[], bytes],
    program: Program,
    options: LoadOptions,
) -> CudaExecutor[LanguageModel]:
    dtype = options.dtype
    device, held_as = Gpu(), getattr(torch, dtype)
    footprint = Footprint(
        weight_bytes(program, held_as),
        lay_out_page(program)[1] * held_as.itemsize,
        CudaExecutor.page_tokens,
        program.max_positions,
        len(group_caches(program).windows),
    )
    smaller = [("--dtype bfloat16", weight_bytes(program, torch.bfloat16))]
    require_room(footprint, device.free_bytes(), smaller if dtype == "float32" else [])
    try:
        forward = Forward(program, held_as, device.torch)
        page_count, max_model_len = size_pool(
            replace(footprint, weight_bytes=0),
            device.free_bytes(),
            options.kv_cache_tokens,
            options.max_model_len,
            PoolDefault(0.4 if options.draft_model else 0.9, inf, _MAX_POOL_CONTEXTS),
        )
        arithmetic = [dtype, device.kernel_version()]
        tokenizer = checkpoint.read_tokenizer()
        model = describe(name, checkpoint, identity, program, tokenizer, max_model_len, arithmetic)
        _log.info("Compiling kernels for %s. The first time, this takes a minute", device.name)
        executor = CudaExecutor(model, program, forward, device, held_as, page_count)
    except torch.OutOfMemoryError:
        raise ModelLoadError(
            f"{device.name} ran out of memory beside {gigabytes(footprint.weight_bytes)} of "
            "weights. Lower --kv-cache-tokens, choose a smaller model, or use --device cpu."
        ) from None
    _log.info(
        "Loaded %s: %s of %s weights on %s, %s, context of %d tokens",
        *(name, gigabytes(footprint.weight_bytes), dtype, device.name),
        *(footprint.describe_pools(page_count, 0), max_model_len),
    )
    return executor
