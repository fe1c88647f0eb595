"""Batching of stateful tensor models by sequence."""
