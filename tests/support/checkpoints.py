"""Small random checkpoints that transformers builds and saves."""

import json

import torch
import transformers

from tests.support.tokenizers import byte_level_backend

VOCAB_SIZE = 333
POSITIONS = 96

_SIZES = {
    "llama": {
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": POSITIONS,
    },
    "gpt2": {"n_embd": 72, "n_layer": 2, "n_head": 3, "n_positions": POSITIONS},
}


def save_random_model(folder, family="llama", dtype="float32", shard_size="1GB", seed=0, **fields):
    """Its weights, biases and gains are all large enough that a wrong detail shows."""
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, bos_token_id=0, eos_token_id=0, **_SIZES[family] | fields
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.17)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_backend(), eos_token="<|im_end|>"
    ).save_pretrained(folder)
    return folder


def edit_json(path, remove=(), **fields):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(kept | fields, indent=2))
