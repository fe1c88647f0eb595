"""Small random models, saved as a checkpoint and, with the `gguf` package, as a GGUF file."""

import json

import gguf
import numpy as np
from safetensors.numpy import save_file
from tests.support.kernel_rig import noise, segment
from tokenizers import pre_tokenizers

from ropeway.compute.batch import Batch, Sampling
from ropeway.models.loader import load_executor

Type = gguf.GGMLQuantizationType

WIDTH, MLP_WIDTH, HEAD_DIM, HEAD_COUNT, KV_HEAD_COUNT, LAYER_COUNT = 256, 512, 64, 4, 2, 2
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "he", "<|im_end|>", "<|endoftext|>"]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
TOKEN_IDS = np.random.default_rng(0).integers(len(TOKENS), size=90).tolist()


def random_tensors(family, tied=False, vocab_size=None):
    """Under transformers' names, and large enough that a wrong detail shows."""
    random = np.random.default_rng(0)
    table_shape = (vocab_size or len(TOKENS), WIDTH)
    shapes = {"model.embed_tokens.weight": table_shape, "model.norm.weight": (WIDTH,)}
    if not tied:
        shapes["lm_head.weight"] = table_shape
    layer = {
        "input_layernorm.weight": (WIDTH,),
        "post_attention_layernorm.weight": (WIDTH,),
        "self_attn.o_proj.weight": (WIDTH, HEAD_COUNT * HEAD_DIM),
        "mlp.gate_proj.weight": (MLP_WIDTH, WIDTH),
        "mlp.up_proj.weight": (MLP_WIDTH, WIDTH),
        "mlp.down_proj.weight": (WIDTH, MLP_WIDTH),
    }
    for name, count in {"q": HEAD_COUNT, "k": KV_HEAD_COUNT, "v": KV_HEAD_COUNT}.items():
        layer[f"self_attn.{name}_proj.weight"] = (count * HEAD_DIM, WIDTH)
        if family == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = (count * HEAD_DIM,)
        if family == "qwen3" and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (HEAD_DIM,)
    for index in range(LAYER_COUNT):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {
        name: ("norm" in name)
        + noise(random, *shape, deviation=shape[-1] ** -0.5 if len(shape) == 2 else 0.2)
        for name, shape in shapes.items()
    }


def write_folder(folder, family, tensors, **fields):
    """Its tokenizer is left to the caller."""
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        "vocab_size": len(tensors["model.embed_tokens.weight"]),
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": HEAD_COUNT,
        "num_key_value_heads": KV_HEAD_COUNT,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-3,
        "rope_theta": 500.0,
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def write_gguf(path, family="llama", tensors=None, type_of=None, fields=(), extra=(), **options):
    """`type_of(name)` picks each matrix's type. `fields` and `extra` tensors override the rest."""
    writer = gguf.GGUFWriter(path, family, **options)
    metadata = {
        f"{family}.embedding_length": WIDTH,
        f"{family}.feed_forward_length": MLP_WIDTH,
        f"{family}.block_count": LAYER_COUNT,
        f"{family}.context_length": 128,
        f"{family}.attention.head_count": HEAD_COUNT,
        f"{family}.attention.head_count_kv": KV_HEAD_COUNT,
        f"{family}.attention.layer_norm_rms_epsilon": 1e-3,
        f"{family}.rope.freq_base": 500.0,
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
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, LAYER_COUNT)
    stored = {}
    for original, values in (tensors or random_tensors(family)).items():
        name = names.get_name(original, (".weight", ".bias"))
        if family == "llama" and (".attn_q." in name or ".attn_k." in name):
            halves = values.reshape(-1, 2, HEAD_DIM // 2, WIDTH)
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


def logprobs(model, token_ids=TOKEN_IDS, **options):
    """Of each token after the first."""
    executor = load_executor(model, kv_cache_tokens=len(token_ids), **options)
    scored = segment(token_ids[:-1], sampling=Sampling(top_logprob_count=0), targets=token_ids[1:])
    values = np.array(executor.step(Batch([scored])).logprobs)
    assert np.isfinite(values).all()
    return values
