"""Writes the schema of Triton's protocol, and its licence, into a folder. The build runs it.

Ropeway needs nothing else of tritonclient, whose dependencies would add 50 MB to an install.
"""

import sys
from importlib.metadata import distribution
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import model_config_pb2, service_pb2

folder = Path(sys.argv[1])
schema = FileDescriptorSet()
for module in (model_config_pb2, service_pb2):
    schema.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
(folder / "triton.binpb").write_bytes(schema.SerializeToString())
licence = distribution("tritonclient").read_text("licenses/LICENSE.txt")
(folder / "triton.LICENSE").write_text(licence, "utf-8")
