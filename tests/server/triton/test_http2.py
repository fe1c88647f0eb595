"""The gRPC port against `h2` as the client, which raises at any frame that breaks the rules."""

import random
import socket
from contextlib import suppress

import pytest
from h2.settings import SettingCodes
from tritonclient.grpc import service_pb2

from tests.support.http2_peer import Peer, connect, framed


@pytest.fixture
def peer(server):
    with connect(server) as connection:
        yield Peer(connection)


def test_a_tiny_window_and_no_header_table_are_respected(peer):
    tiny = {SettingCodes.INITIAL_WINDOW_SIZE: 64, SettingCodes.HEADER_TABLE_SIZE: 0}
    peer.h2.update_settings(tiny)
    peer.call(1, "ModelConfig")
    peer.h2.send_data(1, framed(service_pb2.ModelConfigRequest(name="echo")), end_stream=True)
    body, status = peer.answer()
    assert (status, len(body) > 500) == (0, True)
    assert service_pb2.ModelConfigResponse.FromString(body).config.name == "echo"


def test_padding_priorities_long_headers_and_frames_cut_anywhere(peer):
    peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.call(1, "ModelReady", priority_weight=7)
    for byte in framed(service_pb2.ModelReadyRequest(name="echo")):
        peer.h2.send_data(1, bytes([byte]), pad_length=3)
    peer.h2.ping(bytes(8))
    peer.h2.end_stream(1)
    for byte in peer.h2.data_to_send():
        peer.socket.sendall(bytes([byte]))
    assert peer.answer() == (b"\x08\x01", 0)
    peer.call(3, "ServerLive", ("x-note", "long " * 8000 + "."))
    peer.h2.send_data(3, bytes(5), end_stream=True)
    assert peer.answer() == (b"\x08\x01", 0)


@pytest.mark.parametrize(
    ("method", "data", "status"),
    [("Absent", bytes(5), 12), ("ServerLive", b"", 12), ("ServerLive", b"\0\0\0\0\x09ab", 13)],
)
def test_a_broken_call_leaves_the_connection_usable(peer, method, data, status):
    peer.call(1, method)
    peer.h2.send_data(1, data, end_stream=True)
    assert peer.answer() == (b"", status)
    assert peer.is_live(3)


def test_damaged_bytes_cost_only_their_own_connection(server):
    chance = random.Random(0)
    peer = Peer(None)
    for number, method in [(1, "ModelStreamInfer"), (3, "ModelInfer")]:
        peer.call(number, method)
        peer.h2.send_data(number, framed(service_pb2.ModelInferRequest(model_name="echo")), True)
    intact = peer.h2.data_to_send()
    for _ in range(300):
        damaged = bytearray(intact)
        for _ in range(chance.randint(1, 4)):
            damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 8, 9, 32, 127, 255])
        with connect(server) as connection, suppress(OSError):
            connection.sendall(damaged)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):
                pass
    assert server.grpc.triton.is_server_live()
    assert "Fatal error" not in server.log
