"""The language models' routes, and the dialects that they speak."""
