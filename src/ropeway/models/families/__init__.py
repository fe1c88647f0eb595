"""One file per model family. Each has a `build` that records its forward pass."""
