"""What can go wrong with a state directory."""

from ropeway.core.errors import RopewayError


class StorageError(RopewayError):
    """The state directory cannot be opened, or a record cannot be read, saved or deleted."""


class DirectoryInUseError(StorageError):
    """Another process has the state directory open."""
