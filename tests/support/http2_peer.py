"""A gRPC client made of `h2`, for sending what no ordinary client would."""

import socket

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection


class Peer:
    def __init__(self, connection):
        self.socket = connection
        self.h2 = H2Connection(H2Configuration(header_encoding="utf-8"))
        self.h2.initiate_connection()

    def call(self, number, method, *extra_headers, **options):
        path = f"/inference.GRPCInferenceService/{method}"
        headers = [(":method", "POST"), (":scheme", "http"), (":authority", "x"), (":path", path)]
        self.h2.send_headers(number, [*headers, *extra_headers], **options)

    def answer(self):
        """The body and the status of the next call to end."""
        body, fields = b"", {}
        while "grpc-status" not in fields:
            self.socket.sendall(self.h2.data_to_send())
            data = self.socket.recv(1 << 16)
            assert data
            for event in self.h2.receive_data(data):
                if isinstance(event, events.DataReceived):
                    body += event.data
                    self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    fields |= dict(event.headers)
        return body[5:], int(fields["grpc-status"])

    def is_live(self, number):
        self.call(number, "ServerLive")
        self.h2.send_data(number, bytes(5), end_stream=True)
        return self.answer() == (b"\x08\x01", 0)


def connect(server):
    host, port = server.grpc_address.split(":")
    return socket.create_connection((host, int(port)), timeout=20)


def framed(message):
    data = message.SerializeToString()
    return len(data).to_bytes(5) + data
