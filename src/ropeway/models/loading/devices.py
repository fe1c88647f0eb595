"""Chooses between the CPU and a GPU. PyTorch is imported only if a GPU might be used."""

import logging
from importlib.util import find_spec

from ropeway.compute.cuda.support import lacking_for
from ropeway.compute.program import Program
from ropeway.core.errors import ModelLoadError
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.loading.options import LoadOptions

_log = logging.getLogger(__name__)

AUTO_TRUSTS_CUDA = False
"""Set it once benchmarks/gpu.py has passed on a real GPU."""


def choose_device(checkpoint: Checkpoint, program: Program, options: LoadOptions) -> str:
    """Where the model is to run: cpu or cuda."""
    device = options.device
    has_extra = find_spec("triton") and find_spec("torch")
    if device == "cpu" or (device == "auto" and not has_extra):
        return "cpu"
    reason = _lacking(checkpoint, program, options)
    if device == "auto" and not AUTO_TRUSTS_CUDA:
        reason = reason or "the GPU path has not run on real hardware yet. --device cuda tries it"
    if not (reason or has_extra):
        reason = "it needs PyTorch and Triton. Install Ropeway with its [cuda] extra"
    if not reason:
        from ropeway.compute.cuda.device import why_unusable

        reason = why_unusable(options.dtype)
    if not reason:
        return "cuda"
    if device == "cuda":
        raise ModelLoadError(f"Cannot use --device cuda: {reason}.")
    _log.info("Using the CPU: %s", reason)
    return "cpu"


def _lacking(checkpoint: Checkpoint, program: Program, options: LoadOptions) -> str | None:
    quantize = options.quantize
    if options.lora:
        return "--lora runs only on the CPU so far"
    if options.kv_cache_dtype not in (None, options.dtype):
        return "a --kv-cache-dtype other than --dtype runs only on the CPU so far"
    if quantize or checkpoint.block_types:
        return f"{quantize or '/'.join(checkpoint.block_types)} weights run only on the CPU so far"
    if feature := lacking_for(program):
        family = checkpoint.config.fields["model_type"]
        return f"{family} has {feature}, which only the CPU runs so far"
    return None
