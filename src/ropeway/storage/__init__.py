"""The state directory: a cache of KV pages, and users' records, that outlive the process."""
