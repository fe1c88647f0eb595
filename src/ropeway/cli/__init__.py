"""The command line: flags to settings, progress and tables."""
