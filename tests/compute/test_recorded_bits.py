"""Any machine can check that it gives the same bits as the others: their digest is recorded here.

Weights are made from a hash, so no library's random numbers or rounding come into it.
"""

import hashlib
import json
import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from ropeway.compute.batch import SAMPLE, Batch, Sampling, Segment
from ropeway.compute.cpu import _native
from ropeway.compute.cpu.executor import CpuExecutor, CpuProgram
from ropeway.compute.cpu.numerics import NUMERICS_VERSION
from ropeway.compute.cpu.weight_cache import CachedWeights
from ropeway.compute.program import Weight
from ropeway.models.checkpoint.folder import Checkpoint
from ropeway.models.families.registry import record_program

# By NUMERICS_VERSION. When the bits change, raise that and add an entry: an old one that is edited
# lets fingerprints promise answers that they no longer give.
RECORDED = {
    1: {"every set": "0cce18936ce950f4", "avx2": "fa0cde74214295df", "avx512": "0ff2e24239508ae2"},
    2: {"every set": "8c851a5cf19fc306", "avx2": "fa0cde74214295df", "avx512": "0ff2e24239508ae2"},
}

SIZES = {
    "vocab_size": 75,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
}
CONFIGS = {
    "llama": {
        "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    },
    "gpt2": {"n_embd": 72, "n_layer": 1, "n_head": 4, "n_inner": 100, "n_positions": 512},
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 21,
        "linear_value_head_dim": 83,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 41,
        "shared_expert_intermediate_size": 29,
    },
    "granitemoehybrid": {
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 6,
        "mamba_d_state": 21,
        "shared_intermediate_size": 45,
        "num_local_experts": 0,
    },
    "gpt_oss": {"sliding_window": 37, "num_local_experts": 3, "num_experts_per_tok": 2},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "global_head_dim": 40,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 5,
    },
}
# Of the weights and of the KV cache.
FORMATS = [("float32", "float32"), ("int8", "int8"), ("int4", "bfloat16")]
TEXT = [byte % 75 for byte in hashlib.shake_128(b"text").digest(270)]  # Two blocks of keys.
SAMPLING = Sampling(temperature=0.9, top_p=0.95, seed=7, top_logprob_count=3)


class HashedCheckpoint(Checkpoint):
    def __contains__(self, name):
        return name == "model.embed_tokens.weight"

    def weight(self, name, *shape):
        numbers = np.frombuffer(
            hashlib.shake_128(name.encode()).digest(2 * math.prod(shape)), "<i2"
        )
        values = (numbers.reshape(shape) / (2**14 * math.sqrt(shape[-1]))).astype(np.float32)
        values += np.float32(len(shape) == 1 and name.endswith("weight"))  # A norm's gains.
        return Weight(name, shape, lambda: values)


def describe_run(folder, cpu, model_type, weight_format, kv_format):
    """The tokens and logprobs of one text, and the pages and state that it leaves."""
    fields = SIZES | CONFIGS[model_type] | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(fields))
    save_file({}, folder / "model.safetensors")
    program = CpuProgram(record_program(HashedCheckpoint(folder)), cpu, weight_format, kv_format)
    if weight_format.startswith("int"):
        cached = CachedWeights(folder / f"{model_type}-{weight_format}-{kv_format}.weights", "")
        program.load_quantized_weights([TEXT[:-40:-1], TEXT[100:130]], cached)
    else:
        program.load_weights()
    page_count = -(-len(TEXT) // _native.PAGE_TOKENS) * len(program.cache_windows)
    executor = CpuExecutor(None, program, page_count, int(program.state_slot_bytes > 0))
    slot = executor.state_slot_count - 1
    segment = Segment(TEXT, 0, range(page_count), [SAMPLE] * 30, SAMPLING, state_slot=slot)
    result = executor.step(Batch([segment]))
    assert len(set(result.token_ids)) > 5
    numbers = json.dumps([result.token_ids, result.logprobs, result.top_logprobs], allow_nan=False)
    return numbers.encode() + executor.page_memory.tobytes() + executor.slot_memory.tobytes()


def digest(folder, instruction_set, formats):
    cpu = _native.Cpu(instruction_set, 2)
    runs = [describe_run(folder, cpu, name, *pair) for name in CONFIGS for pair in formats]
    return hashlib.sha256(b"".join(runs)).hexdigest()[:16]


def test_every_machine_gives_the_recorded_bits(tmp_path, instruction_set):
    assert digest(tmp_path, instruction_set, FORMATS) == RECORDED[NUMERICS_VERSION]["every set"]


def test_bfloat16_weights_give_the_bits_recorded_for_their_set(tmp_path, instruction_set):
    if not (recorded := RECORDED[NUMERICS_VERSION].get(instruction_set)):
        pytest.skip("None are recorded.")
    assert digest(tmp_path, instruction_set, [("bfloat16", "bfloat16")]) == recorded
