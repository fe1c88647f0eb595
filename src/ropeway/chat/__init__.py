"""Conversations to prompts, and replies to text, thoughts and tool calls."""
