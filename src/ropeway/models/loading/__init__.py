"""From a model's name to an executor that is ready to run."""
