"""What Triton's protocol does alike over HTTP and gRPC."""
