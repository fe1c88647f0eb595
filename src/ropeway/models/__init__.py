"""Checkpoints, and the layers and families that record their forward passes."""
