"""Checks that a model gave recorded answers, at the cost of reading them."""
