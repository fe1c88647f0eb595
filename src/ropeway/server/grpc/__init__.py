"""The gRPC transport: HTTP/2 connections, and calls on them."""
