"""Checkpoints, and one file per family that records its forward pass."""
