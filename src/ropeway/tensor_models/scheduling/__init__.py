"""Which requests run next, and where. Nothing here owns a thread, a clock or a socket."""
