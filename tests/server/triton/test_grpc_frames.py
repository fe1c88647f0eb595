"""The gRPC port frame by frame, beside grpcio's own server, and under seeded fuzzing."""

import gzip
import logging
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from ropeway.server.grpc import http2
from tests.support.http2_frames import (
    CONTINUATION,
    DATA,
    END_HEADERS,
    END_STREAM,
    GOAWAY,
    HEADERS,
    PADDED,
    PING,
    PREFACE,
    PRIORITY,
    PUSH,
    RESET,
    SETTINGS,
    WINDOW,
    frame,
    frames_from,
    head,
    message,
    outcome,
    setting,
)
from tests.support.http2_peer import connect
from tests.support.triton_in_process import kserve

CALL = head() + message()
OPEN = head("ModelStreamInfer")
LAST = head(stream=9) + message(stream=9)
BIG = (2**31 - 1).to_bytes(4)
PROTOCOL, SIZE = "GOAWAY PROTOCOL_ERROR", "GOAWAY FRAME_SIZE_ERROR"
FLOW, CALM = "GOAWAY FLOW_CONTROL_ERROR", "GOAWAY ENHANCE_YOUR_CALM"
MALFORMED = "RESET PROTOCOL_ERROR"

# What is sent, and how grpcio's server and ours both end it.
AS_GRPCIO = [
    ("a call", CALL, "OK"),
    ("an unknown frame", frame(99, 255, 0, b"?") + CALL, "OK"),
    ("an unknown setting", setting(99, 1) + CALL, "OK"),
    ("priority on an idle stream", frame(PRIORITY, 0, 7, bytes(5)) + CALL, "OK"),
    ("continued headers", head(flags=0) + frame(CONTINUATION, END_HEADERS, 1) + message(), "OK"),
    (
        "a message's subtype",
        head(changes={"content-type": "application/grpc+proto"}) + message(),
        "OK",
    ),
    ("no content type", head(changes={"content-type": None}) + message(), "OK"),
    ("gzip", head(extra=[("grpc-encoding", "gzip")]) + message(gzip.compress(b""), 1), "OK"),
    ("a second message", head() + message(flags=0) + message(), "OK"),
    ("a deadline that holds", head(extra=[("grpc-timeout", "1H")]) + message(), "OK"),
    ("an unknown method", head("Absent") + message(), "UNIMPLEMENTED"),
    ("no message", head(flags=END_HEADERS | END_STREAM), "UNIMPLEMENTED"),
    ("a message too large", head() + frame(DATA, 0, 1, b"\0\x7f\0\0\0"), "RESOURCE_EXHAUSTED"),
    (
        "a deadline that passes",
        head("ModelStreamInfer", extra=[("grpc-timeout", "20m")]),
        "DEADLINE_EXCEEDED",
    ),
    ("a message that is no protobuf", head() + message(b"\xff"), "INTERNAL"),
    ("compressed with no encoding", head() + message(gzip.compress(b""), 1), "INTERNAL"),
    (
        "an unknown encoding",
        head(extra=[("grpc-encoding", "snappy")]) + message(b"x", 1),
        "INTERNAL",
    ),
    (
        "an unknown encoding, unused",
        head(extra=[("grpc-encoding", "snappy")]) + message(),
        "INTERNAL",
    ),
    ("damaged gzip", head(extra=[("grpc-encoding", "gzip")]) + message(b"junk", 1), "INTERNAL"),
    ("a malformed deadline", head(extra=[("grpc-timeout", "soon")]) + message(), "INTERNAL"),
    ("push set to 2", setting(2, 2) + LAST, PROTOCOL),
    ("a frame size too small", setting(5, 100) + LAST, PROTOCOL),
    ("a first window too large", setting(4, 2**31) + LAST, FLOW),
    ("endless pings", frame(PING, 0, 0, bytes(8)) * 1100 + LAST, CALM),
]
# grpcio lets these pass, or ends them otherwise than RFC 9113 and gRPC's protocol ask.
AS_SPECIFIED = [
    ("a message cut short", head() + frame(DATA, END_STREAM, 1, b"\0\0\0\0\x09ab"), "INTERNAL"),
    ("an unknown flag on a message", head() + message(flag=2), "INTERNAL"),
    ("another content type", head(changes={"content-type": "text/plain"}) + message(), "HTTP 415"),
    ("GET", head(changes={":method": "GET"}) + message(), "HTTP 405"),
    ("no authority", head(changes={":authority": None}) + message(), MALFORMED),
    ("another te", head(changes={"te": "gzip"}) + message(), MALFORMED),
    ("no path", head(changes={":path": None}) + message(), MALFORMED),
    ("no scheme", head(changes={":scheme": None}) + message(), MALFORMED),
    ("a late pseudo-header", head(extra=[(":path", "/")]) + message(), MALFORMED),
    ("a name in capitals", head(extra=[("Note", "x")]) + message(), MALFORMED),
    ("a line break in a value", head(extra=[("note", "x\ny")]) + message(), MALFORMED),
    ("a header of HTTP/1", head(extra=[("connection", "close")]) + message(), MALFORMED),
    ("a wrong content-length", head(extra=[("content-length", "6")]) + message(), MALFORMED),
    ("trailers that end nothing", OPEN + frame(HEADERS, END_HEADERS, 1) + LAST, MALFORMED),
    ("data after the end", CALL + message(), "GOAWAY STREAM_CLOSED"),
    (
        "damaged header compression",
        frame(HEADERS, END_HEADERS, 1, b"\xfe") + LAST,
        "GOAWAY COMPRESSION_ERROR",
    ),
    ("data on stream 0", message(stream=0) + LAST, PROTOCOL),
    ("data on an idle stream", message() + LAST, PROTOCOL),
    ("too much padding", OPEN + frame(DATA, PADDED, 1, b"\x05ab") + LAST, PROTOCOL),
    ("headers on stream 0", head(stream=0) + LAST, PROTOCOL),
    ("an even stream", head(stream=2) + LAST, PROTOCOL),
    ("interrupted headers", head(flags=0) + frame(PING, 0, 0, bytes(8)) + LAST, PROTOCOL),
    ("a stray continuation", frame(CONTINUATION, END_HEADERS, 1) + LAST, PROTOCOL),
    ("a reset of stream 0", frame(RESET, 0, 0, bytes(4)) + LAST, PROTOCOL),
    ("a reset of an idle stream", frame(RESET, 0, 1, bytes(4)) + LAST, PROTOCOL),
    ("settings on a stream", frame(SETTINGS, 0, 1) + LAST, PROTOCOL),
    ("a push", OPEN + frame(PUSH, END_HEADERS, 1, (2).to_bytes(4)) + LAST, PROTOCOL),
    ("a ping on a stream", frame(PING, 0, 1, bytes(8)) + LAST, PROTOCOL),
    ("goaway on a stream", frame(GOAWAY, 0, 1, bytes(8)) + LAST, PROTOCOL),
    ("a window update of 0", frame(WINDOW, 0, 0, bytes(4)) + LAST, PROTOCOL),
    ("a stream's window update of 0", OPEN + frame(WINDOW, 0, 1, bytes(4)) + LAST, PROTOCOL),
    ("a window update on an idle stream", frame(WINDOW, 0, 1, BIG) + LAST, PROTOCOL),
    ("a frame too large", OPEN + frame(99, 0, 1, bytes(16_385)) + LAST, SIZE),
    ("a short priority", OPEN + frame(PRIORITY, 0, 1, bytes(4)) + LAST, SIZE),
    ("a short reset", OPEN + frame(RESET, 0, 1, bytes(3)) + LAST, SIZE),
    ("short settings", frame(SETTINGS, 0, 0, bytes(5)) + LAST, SIZE),
    ("settings in an acknowledgement", frame(SETTINGS, 1, 0, bytes(6)) + LAST, SIZE),
    ("a short ping", frame(PING, 0, 0, bytes(7)) + LAST, SIZE),
    ("a short window update", frame(WINDOW, 0, 0, bytes(3)) + LAST, SIZE),
    ("a window that overflows", frame(WINDOW, 0, 0, BIG) + LAST, FLOW),
    ("a stream's window that overflows", OPEN + frame(WINDOW, 0, 1, BIG) + LAST, FLOW),
    ("endless settings", frame(SETTINGS) * 1100 + LAST, CALM),
    ("endless empty data", OPEN + frame(DATA, 0, 1) * 20_000 + LAST, CALM),
    ("endless continuations", head(flags=0) + frame(CONTINUATION, 0, 1) * 100 + LAST, CALM),
]


class Reference(service_pb2_grpc.GRPCInferenceServiceServicer):
    def ModelReady(self, request, context):  # noqa: N802
        return service_pb2.ModelReadyResponse()

    def ModelStreamInfer(self, requests, context):  # noqa: N802
        return (service_pb2.ModelStreamInferResponse() for _ in requests)


@pytest.fixture(scope="module")
def grpcio_address():
    with ThreadPoolExecutor(2) as threads:
        reference = grpc.server(threads)
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Reference(), reference)
        port = reference.add_insecure_port("127.0.0.1:0")
        reference.start()
        yield f"127.0.0.1:{port}"
        reference.stop(0).wait()


@pytest.fixture(scope="module")
def server():
    with kserve() as started:
        yield started


def test_calls_end_as_on_grpcios_server(server, grpcio_address):
    expected = {name: ending for name, _, ending in AS_GRPCIO}
    for address in (grpcio_address, server.grpc_address):
        assert {name: outcome(address, sent) for name, sent, _ in AS_GRPCIO} == expected


def test_what_breaks_the_rules_gets_the_error_that_they_name(server):
    endings = {name: outcome(server.grpc_address, sent) for name, sent, _ in AS_SPECIFIED}
    assert endings == {name: ending for name, _, ending in AS_SPECIFIED}
    assert outcome(server.grpc_address, CALL, opening=PREFACE) == PROTOCOL
    assert outcome(server.grpc_address, b"", opening=b"GET / HTTP/1.1\r\n" * 2) == PROTOCOL


def test_resets_are_bounded(server, monkeypatch):
    few = replace(http2._CONFIGURATION, stream_reset_rate_limit=(20, 0))
    monkeypatch.setattr(http2, "_CONFIGURATION", few)
    resets = [head(stream=n) + frame(RESET, 0, n, bytes(4)) for n in range(1, 61, 2)]
    last = head(stream=99) + message(stream=99)
    assert outcome(server.grpc_address, b"".join(resets[:10]) + last) == "OK"
    assert outcome(server.grpc_address, b"".join(resets) + last).startswith("GOAWAY")


def test_pings_are_bounded_though_each_is_waited_for(server, monkeypatch):
    monkeypatch.setattr(http2, "_MAX_IDLE_FRAMES", 20)
    monkeypatch.setattr(http2, "_IDLE_PERIOD_S", 1e12)
    with connect(server) as connection:
        connection.sendall(PREFACE + frame(SETTINGS) + frame(PING, 0, 0, bytes(8)))
        kinds = []
        for kind, *_ in frames_from(connection):
            kinds.append(kind)
            if kind == PING and len(kinds) < 100:
                connection.sendall(frame(PING, 0, 0, bytes(8)))
    assert (kinds.count(PING), kinds[-1]) == (19, GOAWAY)


def test_no_order_of_frames_harms_the_server(server, caplog):
    chance = random.Random(0)

    def any_frame(stream):
        flags = chance.choice([0, 0, END_STREAM])
        extra = chance.choice([[], [], [("grpc-timeout", "1n")], [("grpc-encoding", "gzip")]])
        method = chance.choice(["ModelStreamInfer", "ModelInfer", "ServerLive", "Absent"])
        return chance.choice(
            [
                *[message(chance.choice([b"", b"\xff"]), chance.choice([0, 0, 1]), stream, flags)]
                * 4,
                head(method, extra=extra, stream=stream + 2, flags=END_HEADERS | flags),
                frame(HEADERS, END_HEADERS | flags, stream),
                frame(RESET, 0, stream, bytes(4)),
                frame(WINDOW, 0, chance.choice([0, stream]), chance.randrange(1, 99).to_bytes(4)),
                setting(4, chance.choice([0, 3, 65_535])),
                frame(chance.randrange(11), chance.randrange(256), stream, chance.randbytes(8)),
            ]
        )

    for _ in range(200):
        with connect(server) as connection, suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(PREFACE + frame(SETTINGS) + OPEN)
            stream = 1
            for _ in range(12):
                sent = any_frame(stream)
                stream = max(stream, int.from_bytes(sent[5:9]))
                connection.sendall(sent)
            connection.shutdown(socket.SHUT_WR)
            list(frames_from(connection))
    assert outcome(server.grpc_address, CALL) == "OK"
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.ERROR] == []
