"""What runs a batch: ONNX Runtime on a thread, or a Python model in its own process."""
