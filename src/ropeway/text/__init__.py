"""Tokenizers, chat templates and the text that tokens make."""
