"""Tokenizers, the text that tokens make, and grammars over them."""
