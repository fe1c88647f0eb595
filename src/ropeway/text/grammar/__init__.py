"""Constrained decoding: schemas and grammars to masks of tokens."""
