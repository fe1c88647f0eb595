"""What llama.cpp made of each architecture, kept so that tests need no llama.cpp.

A recording has the settings and shapes that its converter wrote, and the logprobs that it gave once
those were filled with seeded numbers. `beside_llama_cpp.py --record` renews them.
"""

import json
from pathlib import Path

import gguf
import numpy as np

FOLDER = Path(__file__).parents[2] / "data/gguf/recorded"

_TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32"}


def describe(path):
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    return {
        "architecture": architecture,
        "settings": {
            key.removeprefix(f"{architecture}."): field.contents()
            for key, field in reader.fields.items()
            if key.startswith(f"{architecture}.")
        },
        "shapes": {t.name: t.data.shape for t in reader.tensors if "rope" not in t.name},
        "constants": {t.name: t.data.tolist() for t in reader.tensors if "rope" in t.name},
    }


def save(name, recording, token_ids, logprobs):
    recording = recording | {"token_ids": token_ids, "logprobs": logprobs.round(4).tolist()}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recording.items())
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def write_file(recording, path, matrix_type=gguf.GGMLQuantizationType.F32):
    architecture, shapes = recording["architecture"], recording["shapes"]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in recording["settings"].items():
        kind = _TYPES.get(type(value)) or gguf.GGUFValueType.get_type(value).name
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType[kind])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [f"unused{i}" for i in range(len(tokens), shapes["token_embd.weight"][0])]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (len(tokens) - 259)])
    for name, values in recording["constants"].items():
        writer.add_tensor(name, np.array(values, np.float32))
    random = np.random.RandomState(0)  # Unlike the newer generators, its stream never changes.
    for name, shape in shapes.items():
        values = (random.randint(0, 256, shape, np.uint8) - np.float32(127.5)) / 74
        is_matrix = len(shape) > 1 and name.endswith(".weight") and "norm" not in name
        if name.endswith(".ssm_a"):
            values = -np.exp2(values * 2 - 2)
        elif is_matrix or "inp_shexp" in name:
            values /= np.float32(np.sqrt(shape[-1]))
        else:
            values = values / 4 + np.float32("norm" in name or "scale" in name)
        if architecture == "gemma4" and "attn_q_norm" in name:  # Nothing else scales its scores.
            values /= np.float32(np.sqrt(shape[-1]))
        if is_matrix and shape[-1] % 32 == 0 and "gate_inp" not in name:
            writer.add_tensor(name, gguf.quantize(values, matrix_type), raw_dtype=matrix_type)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
