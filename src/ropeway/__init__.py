"""Ropeway: an inference server for models that keep state between steps."""
