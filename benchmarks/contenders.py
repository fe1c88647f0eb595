"""How each contender is started, with the settings that suit it best."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ropeway.bench.workloads import Workload, decode, join

PORT = "{port}"  # Stands in a command for the free port that is found at launch.
WIDTHS = (16, 8, 4)
CPU_INFO = Path("/proc/cpuinfo").read_text()
HAS_AVX512 = "avx512" in CPU_INFO
IS_ZEN5 = "cpu family\t: 26\n" in CPU_INFO

NO_TELEMETRY = {
    "CI": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


class UnavailableError(Exception):
    """A contender, or its copy of the model, is not installed."""


@dataclass(frozen=True)
class Setting:
    """What all contenders share in one comparison."""

    model: str
    peers: Path
    threads: int
    width: int

    @property
    def is_gguf(self) -> bool:
        """Whether the model is one file for all, which makes the width only a label."""
        return self.model.endswith(".gguf")

    def installed(self, path: str) -> str:
        if not (self.peers / path).exists():
            raise UnavailableError(f"{path} is not in the peers folder")
        return str(self.peers / path)

    def converted(self, names: dict[int, str]) -> str:
        """The peer's own copy of the model at this width."""
        if self.width not in names:
            raise UnavailableError(f"it is not set up for {self.width}-bit weights")
        return self.installed(f"models/{Path(self.model).name}/{names[self.width]}")

    def gguf_file(self) -> str:
        halves = "BF16.gguf" if HAS_AVX512 else "F16.gguf"
        files = {16: halves, 8: "Q8_0.gguf", 4: "Q4_0.gguf"}
        return self.model if self.is_gguf else self.converted(files)


@dataclass(frozen=True)
class Launch:
    """A command line. One without `PORT` is driven through its pipes instead of HTTP."""

    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)


def ropeway(setting: Setting, workload: Workload) -> Launch:
    command = [str(Path(sys.executable).with_name("ropeway")), "serve", setting.model]
    command += ["--port", PORT, "--threads", str(setting.threads)]
    command += ["--speculate", "off"]
    if not workload.prefix_tokens:
        command += ["--no-prefix-cache"]
    if setting.width != 16 and not setting.is_gguf:
        command += ["--quantize", f"int{setting.width}"]
    if workload.streams > 16:
        command += ["--max-in-flight", str(workload.streams)]
    return Launch(command)


def ropeway_on_gguf(setting: Setting, workload: Workload) -> Launch:
    """On the very file that the llama.cpps run."""
    return ropeway(replace(setting, model=setting.gguf_file()), workload)


def llama_server(folder: str, setting: Setting, workload: Workload) -> list[str]:
    """What llama.cpp and its fork have in common."""
    # Its context is split evenly among slots and allocated up front, so it is sized per workload.
    slot_tokens = (workload.context_tokens // 256 + 1) * 256
    return [
        setting.installed(f"{folder}/build/bin/llama-server"),
        *("-m", setting.gguf_file()),
        *("--host", "127.0.0.1", "--port", PORT),
        *("-t", str(setting.threads), "-tb", str(setting.threads)),
        *("-np", str(workload.streams), "-c", str(workload.streams * slot_tokens)),
        *("-b", "512"),
        *(() if workload.prefix_tokens else ("--cache-ram", "0")),
    ]


def llama_cpp(setting: Setting, workload: Workload) -> Launch:
    command = llama_server("llama.cpp", setting, workload)
    # Flash attention wins everywhere but on one short stream.
    command += ["-fa", "off" if workload.measure is decode else "on"]
    return Launch(command if workload.prefix_tokens else [*command, "--no-cache-prompt"])


def ik_llama_cpp(setting: Setting, workload: Workload) -> Launch:
    command = [*llama_server("ik_llama.cpp", setting, workload), "-rtr"]
    # Its 8-bit KV cache wins only with many streams.
    return Launch([*command, "-ctk", "q8_0", "-ctv", "q8_0"] if workload.streams > 1 else command)


def vllm(setting: Setting, workload: Workload) -> Launch:
    dtype = "bfloat16" if HAS_AVX512 else "float32"  # With AVX2, its bfloat16 is far slower.
    # One command serves most workloads, because each start takes about a minute.
    command = [
        *(setting.installed("vllm/bin/python"), "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", setting.model if setting.width == 16 else setting.converted({8: "w8a8"})),
        *("--host", "127.0.0.1", "--port", PORT, "--dtype", dtype),
        *("--max-model-len", "8192", "--max-num-seqs", "64"),
        "--enable-prefix-caching" if workload.prefix_tokens else "--no-enable-prefix-caching",
        *("--generation-config", "vllm", "--disable-log-stats", "--disable-uvicorn-access-log"),
    ]
    cores = sorted(os.sched_getaffinity(0))[: setting.threads]
    openmp = setting.installed("vllm/lib/libiomp5.so")
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        "LD_PRELOAD": f"libtcmalloc_minimal.so.4:{openmp}",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, cores)),
        "VLLM_HOST_IP": "127.0.0.1",
    }
    return Launch(command, environment)


def openvino(setting: Setting, workload: Workload) -> Launch:
    command = [
        setting.installed("openvino/bin/python"),
        str(Path(__file__).with_name("openvino_worker.py")),
        setting.converted({16: "openvino-fp16", 8: "openvino-int8", 4: "openvino-int4"}),
        f"INFERENCE_NUM_THREADS={setting.threads}",
    ]
    # Large steps are faster, but its default of 256 gives the shorter gaps that `join` looks for.
    if workload.measure is not join:
        command += ["max_num_batched_tokens=2048"]
    if workload.prefix_tokens:
        command += ["enable_prefix_caching=true"]
    # Its defaults, an 8-bit KV cache and activation groups of 32, win only on one short stream.
    if setting.width != 16:
        group = 32 if workload.measure is decode else 64
        command += [f"DYNAMIC_QUANTIZATION_GROUP_SIZE={group}"]
    if setting.width != 16 and (workload.measure is decode or not IS_ZEN5):
        command += ["INFERENCE_PRECISION_HINT=f32"]
    elif workload.measure is not decode:
        precision = "bf16" if HAS_AVX512 else "f32"
        command += [f"INFERENCE_PRECISION_HINT={precision}", f"KV_CACHE_PRECISION={precision}"]
    return Launch(command)


CONTENDERS: dict[str, Callable[[Setting, Workload], Launch]] = {
    "ropeway": ropeway,
    "ropeway-gguf": ropeway_on_gguf,
    "llama.cpp": llama_cpp,
    "ik_llama.cpp": ik_llama_cpp,
    "vllm": vllm,
    "openvino": openvino,
}
