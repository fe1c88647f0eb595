"""Triton's gRPC port before its models have loaded. It imports none of the protocol's messages."""

import socket

from ropeway.server.grpc.call import Limits
from ropeway.server.grpc.server import GrpcServer
from ropeway.server.http.tls import Tls
from ropeway.server.triton.common import limits

PATH_PREFIX = "/inference.GRPCInferenceService/"
STANDARD_HEALTH = "/grpc.health.v1.Health/Check"
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"  # Its responses, encoded.
_WHILE_LOADING = {
    f"{PATH_PREFIX}ServerLive".encode(): b"\x08\x01",  # live: true
    f"{PATH_PREFIX}ServerReady".encode(): b"",  # ready: false
    STANDARD_HEALTH.encode(): NOT_SERVING,
}


def grpc_port(listener: socket.socket, tls: Tls | None = None) -> GrpcServer:
    def sizes() -> Limits:
        return Limits(limits.MAX_REQUEST_BYTES, limits.MAX_UNREAD_BYTES)

    return GrpcServer(listener, tls, sizes, _WHILE_LOADING)
