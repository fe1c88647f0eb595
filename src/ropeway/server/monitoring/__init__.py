"""What the server reports of its requests: the log, metrics and the dashboard's lanes."""
