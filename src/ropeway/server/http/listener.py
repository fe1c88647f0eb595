"""Claims a port. Done before a model loads, so that a port in use is reported at once."""

import errno
import ipaddress
import os
import resource
import socket

from ropeway.core.errors import RopewayError

_OPEN_FILES = 10_240  # The most that macOS grants.


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Clients that connect before the server runs wait in its backlog."""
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


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def is_loopback_host(host: str) -> bool:
    """Whether a socket bound to this name or address would be on loopback. Empty means all."""
    found = socket.getaddrinfo(host or None, 0, flags=socket.AI_PASSIVE)
    return all(ipaddress.ip_address(address[4][0]).is_loopback for address in found)


def allow_many_connections() -> None:
    """Raise the soft limit on open files: the usual 1,024 are too few for a full queue."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
