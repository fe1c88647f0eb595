"""The schedulers, which decide what each tick computes."""
