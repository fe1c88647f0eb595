"""Triton's protocol over HTTP."""
