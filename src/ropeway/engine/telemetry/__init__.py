"""Counters, histograms and traces. Nothing is decided by them."""
