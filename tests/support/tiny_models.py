"""Checkpoints of random weights that are written and loaded in a moment, without PyTorch."""

import json

from tests.support.gguf_files import model_config, random_tensors, write_folder
from tests.support.tokenizers import CHATML_TEMPLATE, byte_level_backend


def write_tiny_model(folder, family, **fields):
    tokenizer = byte_level_backend()
    config = model_config(family, vocab_size=tokenizer.get_vocab_size(), **fields)
    write_folder(folder, config, random_tensors(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML_TEMPLATE}))
    return folder
