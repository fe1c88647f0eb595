"""Ensembles: models that pass each request through other models."""
