"""Small random models, saved as a checkpoint and, with the `gguf` package, as a GGUF file."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import pre_tokenizers

from ropeway.compute.batch import NO_SLOT, Batch, Sampling
from ropeway.compute.cpu.executor import CpuProgram
from ropeway.compute.cpu.machine import open_cpu
from ropeway.models.checkpoint.gguf.checkpoint import GgufCheckpoint
from ropeway.models.families.registry import record_program
from ropeway.models.loading.loader import load_executor
from tests.support.kernel_rig import noise, segment

Type = gguf.GGMLQuantizationType

WIDTH, HEAD_DIM = 256, 64
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "<|im_end|>", "<|endoftext|>"]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
TOKEN_IDS = np.random.default_rng(0).integers(len(TOKENS), size=90).tolist()
_CONFIG_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}


def model_config(family, **fields):
    return {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": len(TOKENS),
        "hidden_size": WIDTH,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-3,
        "rope_theta": 500.0,
        "tie_word_embeddings": False,
    } | fields


def random_tensors(config):
    """Under transformers' names, and large enough that a wrong detail shows."""
    random = np.random.RandomState(0)  # Unlike the newer generators, its stream never changes.
    width, mlp_width, head_dim = (
        config[n] for n in ("hidden_size", "intermediate_size", "head_dim")
    )
    query_width = config["num_attention_heads"] * head_dim
    kv_width = config["num_key_value_heads"] * head_dim
    table_shape = (config["vocab_size"], width)
    shapes = {"model.embed_tokens.weight": table_shape, "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = table_shape
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, query_width),
        "mlp.gate_proj.weight": (mlp_width, width),
        "mlp.up_proj.weight": (mlp_width, width),
        "mlp.down_proj.weight": (width, mlp_width),
    }
    for name, size in {"q": query_width, "k": kv_width, "v": kv_width}.items():
        layer[f"self_attn.{name}_proj.weight"] = (size, width)
        if config["model_type"] == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = (size,)
        if config["model_type"] == "qwen3" and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (head_dim,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {
        name: ("norm" in name)
        + noise(random, *shape, deviation=shape[-1] ** -0.5 if len(shape) == 2 else 0.2)
        for name, shape in shapes.items()
    }


def write_folder(folder, config, tensors):
    """Its tokenizer is left to the caller."""
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_gguf(path, config=None, tensors=None, type_of=None, fields=(), extra=(), **options):
    """`type_of(name)` picks each matrix's type. `fields` and `extra` tensors override the rest."""
    config = config or model_config("llama")
    family = config["model_type"]
    writer = gguf.GGUFWriter(path, family, **options)
    metadata = {f"{family}.{key}": config[name] for key, name in _CONFIG_KEYS.items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [1] * (len(TOKENS) - 2) + [3, 3],
        "tokenizer.ggml.merges": ["h e"],
        "tokenizer.ggml.eos_token_id": TOKENS.index("<|im_end|>"),
        "tokenizer.chat_template": TEMPLATE,
    }
    for key, value in (metadata | dict(fields)).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    stored = {}
    for original, values in (tensors or random_tensors(config)).items():
        name = names.get_name(original, (".weight", ".bias"))
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            halves = values.reshape(-1, 2, HEAD_DIM // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        kind = Type[type_of(name)] if type_of and values.ndim == 2 else Type.F32
        stored[name] = gguf.quantize(values, kind), kind
    for name, (data, kind) in (stored | dict(extra)).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def held_bytes(path):
    program = record_program(GgufCheckpoint(path))
    return CpuProgram(program, open_cpu(1), "bfloat16", "bfloat16").weight_bytes


def logprobs(model, token_ids=TOKEN_IDS, **options):
    """Of each token after the first."""
    executor = load_executor(model, kv_cache_tokens=len(token_ids), **options)
    page_count = -(-len(token_ids[1:]) // executor.page_tokens) * len(executor.cache_windows)
    scored = segment(
        token_ids[:-1],
        pages=range(page_count),
        sampling=Sampling(top_logprob_count=0),
        targets=token_ids[1:],
        state_slot=0 if executor.state_slot_count else NO_SLOT,
        is_long=len(token_ids) > (executor.short_context_tokens or np.inf),
    )
    values = np.array(executor.step(Batch([scored])).logprobs)
    assert np.isfinite(values).all()
    return values
