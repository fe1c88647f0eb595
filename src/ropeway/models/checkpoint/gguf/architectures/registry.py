"""The architectures that Ropeway reads, by a file's `general.architecture`."""

from ropeway.models.checkpoint.gguf.architectures import gemma, gpt, granite, lfm2, llama, qwen
from ropeway.models.checkpoint.gguf.architectures.base import Architecture

ARCHITECTURES: dict[str, type[Architecture]] = {
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gpt-oss": gpt.GptOss,
    "gpt2": gpt.Gpt2,
    "granite": granite.Granite,
    "granitehybrid": granite.Granite,
    "granitemoe": granite.Granite,
    "lfm2": lfm2.Lfm2,
    "lfm2moe": lfm2.Lfm2Moe,
    "llama": llama.Llama,
    "mistral3": llama.Mistral3,
    "phi3": llama.Phi3,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen35": qwen.Qwen35,
    "qwen35moe": qwen.Qwen35Moe,
    "qwen3moe": qwen.Qwen3Moe,
    "smollm3": llama.SmolLm3,
}
