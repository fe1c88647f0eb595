"""A small random checkpoint of each family that reads images, with transformers' processor."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.random_families import save_random_model

_SIGLIP = {
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 32,
    "patch_size": 4,
}
_QWEN = {
    "depth": 2,
    "hidden_size": 40,
    "intermediate_size": 50,
    "num_heads": 2,
    "out_hidden_size": 72,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
_PLACES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
# The first is the image token, and has the id 257.
_MARKERS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", *_PLACES],
    "gemma3": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    "qwen3_5": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
_WRITTEN = {
    "idefics3": "<image>",
    "gemma3": "<start_of_image>",
    "qwen3_5": "<|vision_start|><|image_pad|><|vision_end|>",
}
FAMILIES = list(_MARKERS)


def _template(family):
    """SmolVLM's kind takes a content only as a list."""
    takes_strings = "true" if family != "idefics3" else "false"
    return (
        "{% for m in messages %}{{ m.role + ':\\n' }}"
        f"{{% if {takes_strings} and m.content is string %}}{{{{ m.content }}}}{{% else %}}"
        "{% for part in m.content %}{% if part.type == 'image' %}"
        f"{{{{ '{_WRITTEN[family]}' }}}}"
        "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{{ '<end_of_utterance>' }}"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def save_vision_model(family, folder):
    """Returns transformers' model and processor."""
    import transformers as hf
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
    from transformers.models.idefics3.image_processing_pil_idefics3 import (
        Idefics3ImageProcessorPil,
    )
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    case, family = family, family.removesuffix("_moe-stacked")
    options = {"tokenizer": _tokenizer(family), "chat_template": _template(family)}
    if family == "idefics3":
        model = save_random_model(family, folder, vision_config=_SIGLIP, image_token_id=257)
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        images = Idefics3ImageProcessorPil(**sizes)
        processor = hf.Idefics3Processor(images, image_seq_len=16, **options)
    elif family == "gemma3":
        fields = {"vision_config": _SIGLIP, "image_token_index": 257, "mm_tokens_per_image": 16}
        model = save_random_model(family, folder, **fields)
        images = Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        processor = hf.Gemma3Processor(images, image_seq_length=16, **options)
    else:
        model = save_random_model(case, folder, vision_config=_QWEN, image_token_id=257)
        bounds = {"shortest_edge": 256, "longest_edge": 5000}
        images = Qwen2VLImageProcessorPil(size=bounds, patch_size=4)
        processor = _without_video(hf.Qwen3VLProcessor)(images, **options)
    for part in (options["tokenizer"], images):
        part.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(options["chat_template"])
    return model, processor


def _without_video(processor_class):
    """Its part for video needs torchvision."""

    class Processor(processor_class):
        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    return Processor


def _tokenizer(family):
    from transformers import PreTrainedTokenizerFast

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*_MARKERS[family], "<end_of_utterance>"])
    names = ("image_token", "boi_token", "eoi_token") if family == "gemma3" else ()
    named = dict(zip(names, _MARKERS[family], strict=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=named)


def picture(width, height, seed=0):
    blotches = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height))


def saved(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def asking(*contents):
    """A user's message, of texts and images."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in contents
    ]
    return {"role": "user", "content": parts}
