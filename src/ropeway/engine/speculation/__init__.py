"""Guesses the next tokens of running requests, for the model to check several at once."""
