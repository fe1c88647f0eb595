"""Errors of the registry, apart from it so that a server without one need not import it."""

from ropeway.core.errors import InvalidRequestError, RopewayError


class ModelNotFoundError(InvalidRequestError):
    """The request names a model that this server does not serve."""


class NoRoomError(RopewayError):
    """A model can be loaded only once another has been unloaded. No client sees this."""
