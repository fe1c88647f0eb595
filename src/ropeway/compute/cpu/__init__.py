"""The CPU back end, over the kernels in `native/`."""
