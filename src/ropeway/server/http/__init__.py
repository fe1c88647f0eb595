"""The HTTP transport: listeners, connections and request bodies."""
