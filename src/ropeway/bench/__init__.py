"""The load client behind `ropeway bench`."""
