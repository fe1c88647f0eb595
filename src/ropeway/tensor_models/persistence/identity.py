"""What makes a tensor model the same one from one start to the next. A stored format.

To leave out a file that the model runs from would give wrong answers, and to count one too many
only sets its sequences aside. So a file counts wherever there is doubt.
"""

import json
import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator
from hashlib import file_digest, sha256
from pathlib import Path

import xxhash

from ropeway.tensor_models.config.checks import PARKING_PARAMETER
from ropeway.tensor_models.config.messages import Message, datatype_of
from ropeway.tensor_models.config.reading import CONFIG_FILE

# What editors, patches and people leave beside a model: backups, logs and papers.
_LEFTOVER = re.compile(
    r".*(~|\.(bak|backup|old|orig|rej|save|swp|tmp|log|md|rst|ipynb))([._-]?\d+)*"
    r"|#.*#|(readme|licen[cs]e|notice|changelog|notes|todo|requirements)(\.txt)?|nohup\.out",
    re.IGNORECASE,
)
# In a graph, the entry that names a file of weights: the key, then the length of the value.
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_IMPORT = re.compile(r"\b(?:from +([\w.]+) +import|import +([\w., ]+))")
_KNOWN_MODULES = {"", "numpy", "triton_python_backend_utils", *sys.stdlib_module_names}
# Code with none of these words, and no other library, has no way to a file that it does not name.
_FINDS_FILES = re.compile(
    r"\b(__(file|path|spec|import)__|model_repository|get_model_dir|importlib|pkgutil|runpy"
    r"|exec|eval|open|load|loadtxt|genfromtxt|fromfile|memmap|pickle|pathlib|glob|os|subprocess)\b"
)


def identity_of(config: Message, folder: Path, version: int) -> bytes:
    """Of what gives a state its meaning: the files that the model runs from, and its settings.

    Instances, batch sizes, delays and the idle limit can be tuned without changing it.
    """
    return _identity(config, folder, version, _files_in_use(config, folder, version))


def identity_of_file(config: Message, path: Path) -> bytes:
    """Of an ONNX file with no folder of its own, whose neighbours count only if it names them."""
    paths = {path}
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as graph:
        for start, length in [(entry.end(), entry[1]) for entry in _LOCATION.finditer(graph)]:
            size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(length))
            paths.add(path.parent / os.fsdecode(graph[start : start + size]))
    return _identity(config, path.parent, 1, filter(os.path.isfile, paths))


def identity_of_every_file(config: Message, folder: Path, version: int) -> bytes:
    """What the first release filed sequences under."""
    return _identity(config, folder, version, _files(folder, version))


def _identity(config: Message, folder: Path, version: int, paths: Iterable[Path]) -> bytes:
    batching = config.sequence_batching
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    parameters.pop(PARKING_PARAMETER, None)
    settings = [
        version,
        config.default_model_filename,
        config.max_batch_size > 0,
        parameters,
        [[c.name, *(kind.data_type for kind in c.control)] for c in batching.control_input],
        [[t.name, datatype_of(t), *t.dims] for t in (*config.input, *config.output)],
        [[s.input_name, s.output_name, datatype_of(s), *s.dims] for s in batching.state],
    ]
    files = {path.relative_to(folder).as_posix(): _digest(path) for path in paths}
    return sha256(json.dumps([settings, files], sort_keys=True).encode()).digest()


def _files_in_use(config: Message, folder: Path, version: int) -> set[Path]:
    paths = set(_files(folder, version))
    main = folder / str(version) / (config.default_model_filename or "model.py")
    settings = " ".join(
        [value.string_value for value in config.parameters.values()]
        + [one.data_file for state in config.sequence_batching.state for one in state.initial_state]
    )
    used = {path for path in paths if path == main or path.name in settings}
    if main not in paths or not main.stat().st_size:
        return used | {path for path in paths if not _LEFTOVER.fullmatch(path.name)}
    if config.backend == "onnxruntime":
        # A graph names the files that hold its weights.
        with main.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as graph:
            return used | {p for p in paths - used if graph.find(os.fsencode(p.name)) >= 0}
    return _files_of_python(folder, paths, used, settings)


def _files_of_python(folder: Path, paths: set[Path], used: set[Path], settings: str) -> set[Path]:
    """Adds to `used`, from the code that is in it, until no more is found."""
    modules = _KNOWN_MODULES | {
        part.removesuffix(".py")
        for path in paths
        if path.suffix == ".py"
        for part in path.relative_to(folder).parts
    }
    while True:
        code = "\n".join(p.read_text("utf-8", "replace") for p in used if p.suffix == ".py")
        words = set(re.findall(r"\w+", f"__init__ {code} {settings}"))
        imported = {
            name.strip().partition(" ")[0].partition(".")[0]
            for names in _IMPORT.findall(code)
            for name in "".join(names).split(",")
        }
        finds_files = bool(imported - modules or _FINDS_FILES.search(code))
        found = set()
        for path in paths - used:
            is_named = path.name in code or (path.suffix == ".py" and path.stem in words)
            is_in_reach = finds_files or path.suffix not in (".py", ".txt")
            if is_named or (is_in_reach and not _LEFTOVER.fullmatch(path.name)):
                found.add(path)
        if not found:
            return used
        used |= found


def _files(folder: Path, version: int) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_unless_forbidden):
        is_top = parent == str(folder)
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__pycache__"))
            and not (is_top and name.isdecimal() and name != str(version))
        ]
        for name in names:
            path = Path(parent, name)
            if not name.startswith(".") and path != folder / CONFIG_FILE and path.is_file():
                yield path


def _unless_forbidden(error: OSError) -> None:
    """A folder that fails to be read just now must not make the model seem another."""
    if not isinstance(error, PermissionError):
        raise error


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()
