"""Sequences in the state directory: parked while idle, or saved at a stop."""
