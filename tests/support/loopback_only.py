"""Runs a command in a new network namespace that has only loopback, where Ray can reach nothing.

python -m tests.support.loopback_only COMMAND...
"""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

UNSHARE = ["unshare", "--map-root-user", "--net"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "LOOPBACK_ONLY" in os.environ


def isolated(command):
    return [*UNSHARE, sys.executable, __file__, "--inside", *command]


def unroutable_count():
    """How often anything in the namespace has aimed at an IPv4 address beyond loopback."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    return int(values.split()[names.split().index("OutNoRoutes")])


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        os.execvp("unshare", isolated(sys.argv[1:]))
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH14x", b"lo", _UP))
    # Ray lowers its workers' priority, so that other tests would starve them.
    variables = {"LOOPBACK_ONLY": "1", "HF_HUB_OFFLINE": "1", "RAY_worker_niceness": "0"}
    os.execvpe(sys.argv[2], sys.argv[2:], os.environ | variables)
