"""Small random embedders and cross-encoders, saved as sentence-transformers saves them."""

import json

import tokenizers
from tokenizers import models, pre_tokenizers, processors

_SIZES = {
    "vocab_size": 40,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 702,
    "pad_token_id": 1,
}
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def text_of(word_count, seed=0):
    return " ".join(LETTERS[(seed + i * i + i // 7) % 26] for i in range(word_count))


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, pooling, *kinds):
    """Lists a Transformer, a Pooling with this config, and `kinds`."""
    paths = ["", *(f"{i}_{kind}" for i, kind in enumerate(["Pooling", *kinds], 1))]
    names = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", "Pooling", *kinds)]
    listed = [{"path": path, "type": name} for path, name in zip(paths, names, strict=True)]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", pooling)


def save_random_embedder(folder, model_type, auto_class="AutoModel", **fields):
    """Returns transformers' model and its tokenizer, whose words are the letters."""
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | fields)
    model = getattr(transformers, auto_class).from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter += 0.3 * torch.randn_like(parameter)
        else:
            parameter.normal_(0, 1 if "embed" in name else parameter.shape[-1] ** -0.5)
    model.save_pretrained(folder)
    words = ["<s>", "<pad>", "</s>", "<unk>", *LETTERS]
    tokenizer = tokenizers.Tokenizer(
        models.WordLevel(dict(map(reversed, enumerate(words))), "<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    pair = "<s> $A </s> $B:1 </s>:1" if model_type == "bert" else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair=pair, special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


def run_reference(model, encoding):
    """The hidden states of one text, or a classifier's logits."""
    import torch

    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if any(encoding.type_ids) else {}
    return model(input_ids=torch.tensor([encoding.ids]), **types)[0][0].numpy()
