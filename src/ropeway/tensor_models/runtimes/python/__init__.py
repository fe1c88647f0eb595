"""Python models. `instance` and `process` run in the server; the rest in the model's process."""
