"""Programs, batches and the executors that run them."""
