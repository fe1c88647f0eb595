"""HTTP/2 frames made by hand, and what a server does about them."""

import socket
import struct
from contextlib import suppress

import hpack
from grpc import StatusCode
from h2.errors import ErrorCodes

DATA, HEADERS, PRIORITY, RESET, SETTINGS, PUSH, PING, GOAWAY, WINDOW, CONTINUATION = range(10)
END_STREAM, END_HEADERS, PADDED = 1, 4, 8
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
STATUS_NAMES = {str(status.value[0]): status.name for status in StatusCode}


def frame(kind, flags=0, stream=0, payload=b""):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def setting(number, value):
    return frame(SETTINGS, 0, 0, struct.pack(">HI", number, value))


def block(method="ModelReady", changes=(), extra=()):
    """A call's headers. In `changes`, None takes one away."""
    fields = {
        ":method": "POST",
        ":scheme": "http",
        ":authority": "x",
        ":path": f"/inference.GRPCInferenceService/{method}",
        "te": "trailers",
        "content-type": "application/grpc",
    } | dict(changes)
    given = [(name, value, True) for name, value in (*fields.items(), *extra) if value is not None]
    return hpack.Encoder().encode(given, huffman=False)


def head(*arguments, stream=1, flags=END_HEADERS, **options):
    return frame(HEADERS, flags, stream, block(*arguments, **options))


def message(data=b"", flag=0, stream=1, flags=END_STREAM):
    return frame(DATA, flags, stream, bytes([flag]) + len(data).to_bytes(4) + data)


def frames_from(connection):
    with connection.makefile("rb") as file, suppress(ConnectionError):
        while len(start := file.read(9)) == 9:
            yield *struct.unpack(">BBI", start[3:]), file.read(int.from_bytes(start[:3]))


def outcome(address, sent, opening=None):
    """The first thing to end: a call, with its status; a stream; or the connection."""
    host, port = address.split(":")
    decoder, fields = hpack.Decoder(), {}
    with socket.create_connection((host, int(port)), 20) as connection:
        with suppress(ConnectionError):
            connection.sendall((opening or PREFACE + frame(SETTINGS)) + sent)
        for kind, flags, _, payload in frames_from(connection):
            if kind == GOAWAY:
                return f"GOAWAY {ErrorCodes(int.from_bytes(payload[4:8])).name}"
            if kind == RESET:
                return f"RESET {ErrorCodes(int.from_bytes(payload)).name}"
            if kind == HEADERS:
                fields |= decoder.decode(payload)
                if flags & END_STREAM:
                    status = STATUS_NAMES[fields["grpc-status"]]
                    return status if fields[":status"] == "200" else f"HTTP {fields[':status']}"
    return "closed"
