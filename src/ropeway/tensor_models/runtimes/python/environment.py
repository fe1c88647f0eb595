"""The Python that a model runs in: Ropeway's own, or the one that EXECUTION_ENV_PATH names."""

import asyncio
import subprocess
import sys
import tarfile
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

from ropeway.tensor_models.config.messages import ConfigError, Message
from ropeway.tensor_models.config.reading import ENVIRONMENT_PARAMETER, MODEL_DIRECTORY

_FIELD = f"parameters '{ENVIRONMENT_PARAMETER}'"
_HOST_MODULE = "ropeway.tensor_models.runtimes.python.host"
OWN_COMMAND = (sys.executable, "-u", "-P", "-m", _HOST_MODULE)

# As Triton starts a model: activated, and with the environment's shared libraries first.
_ACTIVATE = """
[ -f "$0/bin/activate" ] && source "$0/bin/activate"
LD_LIBRARY_PATH="$0/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" exec "$0/bin/python" "$@"
"""
_PROBE = """
import sys
assert sys.version_info >= (3, 10), "it has Python %d.%d" % sys.version_info[:2]
import numpy
assert hasattr(numpy, "from_dlpack"), "it has NumPy " + numpy.__version__
"""
# To put Ropeway's folder on the path would bring in the packages beside it, NumPy among them.
_RUN_HOST = f"""
import importlib.util, runpy, sys
sys.path = [entry for entry in sys.path if entry]
spec = importlib.util.spec_from_file_location("ropeway", sys.argv.pop(1))
sys.modules["ropeway"] = importlib.util.module_from_spec(spec)
runpy.run_module({_HOST_MODULE!r}, run_name="__main__")
"""


class Environments:
    """The models' environments. An archive is unpacked once, however many models name it."""

    def __init__(self) -> None:
        self._unpacked: dict[tuple[Path, int], Path] = {}
        self._lock = asyncio.Lock()

    async def command_for(self, config: Message, folder: Path) -> tuple[str, ...]:
        """The command that starts a process for the model."""
        if ENVIRONMENT_PARAMETER not in config.parameters:
            return OWN_COMMAND
        text = config.parameters[ENVIRONMENT_PARAMETER].string_value
        path = Path(text.replace(MODEL_DIRECTORY, str(folder))).resolve()
        async with self._lock:
            try:
                python = await asyncio.to_thread(self._open, path)
            except (OSError, EOFError, tarfile.TarError) as error:
                raise ConfigError(_FIELD, f"cannot read {path}: {error}") from error
        return *python, "-u", "-c", _RUN_HOST, str(Path(__file__).parents[3] / "__init__.py")

    async def close(self) -> None:
        while self._unpacked:
            await asyncio.to_thread(rmtree, self._unpacked.popitem()[1], ignore_errors=True)

    def _open(self, path: Path) -> tuple[str, ...]:
        root = path if path.is_dir() else self._unpack(path)
        if not (root / "bin" / "python").exists():
            raise ConfigError(_FIELD, f"{path} holds no bin/python")
        python = "bash", "-c", _ACTIVATE, str(root)
        probe = subprocess.run([*python, "-c", _PROBE], input=b"", capture_output=True, check=False)
        if probe.returncode:
            cause = probe.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ConfigError(_FIELD, f"{path} needs Python 3.10 and NumPy 1.23, or later: {cause}")
        return python

    def _unpack(self, path: Path) -> Path:
        key = path, path.stat().st_mtime_ns
        if key not in self._unpacked:
            root = Path(mkdtemp(prefix="ropeway-env-"))
            try:
                with tarfile.open(path) as archive:
                    # It holds absolute links, and is trusted: it is about to be run.
                    archive.extraction_filter = lambda member, _: member
                    archive.extractall(root)
            except BaseException:
                rmtree(root, ignore_errors=True)
                raise
            self._unpacked[key] = root
        return self._unpacked[key]
