"""A model's files: its config and its tensors, as safetensors or GGUF."""
