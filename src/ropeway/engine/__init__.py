"""Continuous batching of language-model generation."""
