"""Claims a port. Done before a model loads, so that a port in use is reported at once."""

import errno
import os
import socket

from ropeway.core.errors import RopewayError


def listen(host: str, port: int) -> socket.socket:
    """Clients that connect before the server is ready wait in the socket's backlog."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=2048)
    except socket.gaierror as error:
        reason = str(error.strerror)
    except OSError as error:
        reason = os.strerror(error.errno or errno.EINVAL)
    raise RopewayError(f"Cannot listen on {host} port {port}: {reason}.")


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
