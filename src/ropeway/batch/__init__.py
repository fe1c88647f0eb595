"""Runs files in OpenAI's batch format."""
