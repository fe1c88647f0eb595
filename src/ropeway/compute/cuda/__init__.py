"""Runs a `Program` on an NVIDIA GPU: PyTorch for memory and graphs, and kernels in Triton."""
