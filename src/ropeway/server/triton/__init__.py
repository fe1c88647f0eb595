"""The KServe v2 inference protocol, over HTTP and gRPC, as Triton speaks it."""
