"""The flags of `ropeway serve` that concern Triton's protocol. They are spelt as Triton's."""

import argparse
import logging
from enum import StrEnum
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from ropeway.cli import groups
from ropeway.cli.command import Command
from ropeway.tensor_models.settings import OnnxFile

logger = logging.getLogger(__name__)

# Launch scripts pass these to tritonserver. They tune what Ropeway does not have, and none of them
# guards anything, so a script keeps working. Any other flag of tritonserver is refused.
_WITHOUT_EFFECT = """
    allow-cpu-metrics allow-gpu-metrics backend-config backend-directory
    buffer-manager-thread-count cache-config cuda-memory-pool-byte-size
    cuda-virtual-address-size disable-auto-complete-config grpc-infer-allocation-pool-size
    grpc-infer-thread-count grpc-keepalive-time
    grpc-keepalive-timeout http-thread-count id log-error log-format log-info log-verbose
    log-warning metrics-config metrics-interval-ms min-supported-compute-capability
    model-load-thread-count pinned-memory-pool-byte-size rate-limit repository-poll-secs
    response-cache-byte-size strict-model-config strict-readiness
    cache-directory enable-peer-access grpc-http2-max-pings-without-data
    grpc-keepalive-permit-without-calls grpc-max-response-pool-size host-policy
    model-load-gpu-limit model-load-retry-count rate-limit-resource repoagent-directory
    trace-config trace-count trace-file trace-level trace-log-frequency trace-rate
"""
_FIXED = {
    "true": "allow-http allow-metrics",
    "false": "allow-sagemaker allow-vertex-ai grpc-use-ssl grpc-use-ssl-mutual model-namespacing "
    "reuse-grpc-port reuse-http-port",
}
_SWITCH_WORDS = ("true", "1", "on", "false", "0", "off")
GRPC_PORT = 8001


class ControlMode(StrEnum):
    NONE = "none"
    EXPLICIT = "explicit"


class Compression(StrEnum):
    NONE = "none"
    LOW = "low"
    MEDIUM = "medium"
    HIGH = "high"

    @property
    def zlib_level(self) -> int:
        return {"none": 0, "low": 1, "medium": 6, "high": 9}[self]


def _parse_switch(text: object) -> str:
    """A word, since Typer makes of a bool a flag that takes no value."""
    words = {"1": "true", "on": "true", "0": "false", "off": "false"}
    if (word := words.get(str(text).lower(), str(text).lower())) not in words.values():
        raise ValueError
    return word


Folders = Annotated[
    list[Path] | None,
    groups.tensors(
        "--model-repository",
        "--model-store",
        exists=True,
        file_okay=False,
        help="A folder of models laid out for Triton. Repeat for several.",
    ),
]
GrpcPort = Annotated[
    int | None,
    groups.network(
        min=0,
        max=65535,
        help="The port for Triton's gRPC API.",
        show_default=f"{GRPC_PORT} with a repository, else none",
    ),
]
GrpcAddress = Annotated[
    str | None, groups.network(help="The address for gRPC.", show_default="--host")
]
MetricsPort = Annotated[
    int | None, groups.network(min=0, max=65535, help="A further port that serves only /metrics.")
]
MetricsAddress = Annotated[
    str | None, groups.network(help="The address for --metrics-port.", show_default="--host")
]
Control = Annotated[
    ControlMode,
    groups.tensors(case_sensitive=False, help="`explicit` lets clients load and unload models."),
]
StartupModels = Annotated[
    list[str] | None,
    groups.tensors(help="With explicit control, a model to load at the start, or *."),
]
ExitTimeout = Annotated[
    float,
    groups.scheduling(min=0, help="How long running work gets to end, at shutdown or unloading."),
]
SequenceIdle = Annotated[
    float,
    groups.state(
        min=1, max=1e12, help="How long a language model or an .onnx file holds an idle sequence."
    ),
]
ExitOnError = Annotated[
    str,
    groups.tensors(
        parser=_parse_switch, metavar="true|false", help="Stop if a model fails to load."
    ),
]
AllowGrpc = Annotated[
    str, groups.network(parser=_parse_switch, metavar="true|false", help="Whether to serve gRPC.")
]
AllowClientShm = Annotated[
    str,
    groups.tensors(
        parser=_parse_switch,
        metavar="[true|false]",
        help="Let clients on this machine pass tensors in shared memory.",
    ),
]
GrpcCompression = Annotated[
    Compression, groups.tensors(case_sensitive=False, help="How hard to compress gRPC's responses.")
]
States = Annotated[
    list[str] | None,
    groups.tensors(
        metavar="INPUT=OUTPUT", help="For an .onnx MODEL: feed OUTPUT back as the next INPUT."
    ),
]
Constants = Annotated[
    list[str] | None,
    groups.tensors(
        metavar="INPUT=JSON", help="For an .onnx MODEL: an input that is always the same."
    ),
]
LogFile = Annotated[Path | None, Option(dir_okay=False, help="Also append the log to this file.")]


def read_onnx_files(
    names: list[str], states: list[str], constants: list[str], max_idle_s: float
) -> list[OnnxFile]:
    """The MODEL arguments that are ONNX files."""
    paths = [Path(name).absolute() for name in names if name.lower().endswith(".onnx")]
    if (states or constants) and len(paths) != 1:
        raise BadParameter("--state and --constant-input need exactly one .onnx MODEL.")
    for path in paths:
        if not path.is_file():
            raise BadParameter(f"{path} is not a file.")
    pairs = _read_pairs("--state", states), _read_pairs("--constant-input", constants)
    return [OnnxFile(path, *pairs, max_idle_s) for path in paths]


def _read_pairs(flag: str, texts: list[str]) -> dict[str, str]:
    """One with no value is left for the loader to refuse, since it can list the graph's names."""
    pairs = {name: value for name, _, value in (text.partition("=") for text in texts)}
    if len(pairs) < len(texts):
        raise BadParameter(f"{flag} names an input more than once.")
    return pairs


def log_to(path: Path) -> None:
    try:
        handler = logging.FileHandler(path, encoding="utf-8")
    except OSError as error:
        raise BadParameter(f"--log-file: {error}") from None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.getLogger().addHandler(handler)


class ServeCommand(Command):
    """Takes tritonserver's other flags out of the command line, with a warning for each."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # A shell is completing a word, and must get no message.
            return super().parse_args(ctx, args)
        parser = argparse.ArgumentParser(
            "ropeway serve", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False
        )
        for name in _WITHOUT_EFFECT.split():
            takes_value = name != "disable-auto-complete-config"
            details: dict[str, Any] = {"nargs": "?"} if takes_value else {"action": "store_true"}
            parser.add_argument(f"--{name}", dest=name, default=argparse.SUPPRESS, **details)
        for value, names in _FIXED.items():
            for name in names.split():
                parser.add_argument(f"--{name}", type=_parse_switch, choices=[value])
        taken, rest = parser.parse_known_args(args)
        # Typer has no option whose value may be left out.
        for index, (word, following) in enumerate(pairwise([*rest, ""])):
            if word == "--allow-client-shm" and following.lower() not in _SWITCH_WORDS:
                rest[index] += "=true"
        left = super().parse_args(ctx, rest)  # First, for --log-level.
        for name in _WITHOUT_EFFECT.split():
            if name in taken:
                logger.warning("--%s has no effect in Ropeway", name)
        return left
