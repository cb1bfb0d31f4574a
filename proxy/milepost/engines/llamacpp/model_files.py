"""Read from a llama-server's process which files it loaded, and which of its flags change the state that it computes.

Every flag counts unless it is known to be harmless. So a flag of a later build may cost a miss, but never an answer.
Every function blocks.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milepost.engines.local_process import LocalProcess
from milepost.engines.weights import FileVersion, ModelFiles, is_unchanged_since

PROGRAM = re.compile(r"llama(-server.*)?")
VARIABLE_PREFIX = "LLAMA_ARG_"
HEADER_BYTES = 32 * 1024**2  # the names of a model's tensors come after its vocabulary
LONG_ROPE = b"rope_factors_long"  # a model with this tensor rotates its keys by the size of the context

# Flags and LLAMA_ARG_* variables, in lower case, with dashes, and without a leading "no-".
MODEL_FLAGS = ("m", "model")
PROJECTOR_FLAGS = ("mm", "mmproj")
PROJECTOR_URL_FLAGS = ("mmu", "mmproj-url")
_HARMLESS = (
    # Where the model comes from. Its files speak for it.
    "m model mu model-url dr docker-repo hf[rft]? hf-(repo|file|token) offline models-.*",
    # The server
    "a alias tags host port reuse-port api-.* ssl-.* cors-.* (static-)?path (web)?ui(-.*)? tools(-.*)? mcp-.* ag agent",
    "allow-.* connect(-.*)? to timeout sse-.* metrics props slots endpoint-.* media-.* sleep-idle-seconds warmup",
    "slot-save-path v lv verbose verbosity log-.* perf",
    # The size of the context, batches and caches
    "c ctx-size kv-unified-per-slot fit[tc]? fit-.* b batch(-size)? ub ubatch(-size)? cb nocb cont-batching cram",
    "cache-(ram|idle-slots|prompt) ctxcp (ctx|swa)-checkpoints cms cpent checkpoint-.* sps slot-prompt-similarity",
    # Where and how fast it computes, which changes only the rounding
    "t tb threads(-.*)? cpu-.* prio(-.*)? poll(-.*)? numa mlock mmap (load|lazy)-mode lm lzm dev device rpc ngl",
    "(n-)?gpu-layers sm split-mode ts tensor-split mg main-gpu ot override-tensor n?cmoe n-cpu-.* moe-cache-.*",
    "n?kvo .*-offload check-tensors",
    # What makes a prompt's tokens, which are compared themselves
    "jinja chat-template(-.*)? rea reasoning(-.*)? think(-.*)? skip-chat-parsing prefill-assistant",
    # Sampling
    "n (n-)?predict s seed samplers? sampl.*-seq temp(erature)? top-.* min-p typical(-p)? xtc-.* repeat-.* .*-penalty",
    "dry-.* adaptive-.* dynatemp-.* mirostat(-.*)? l logit-bias ignore-eos grammar(-file)? jf? json-schema(-file)?",
    "bs backend-sampling (spec-)?draft(-[np])?(-m(ax|in)|-split)? spec-ngram-.*",
)
HARMLESS = re.compile("|".join(" ".join(_HARMLESS).split()))
_FLAG = re.compile(r"--?[a-zA-Z][\w.-]*")
_INI_LINE = re.compile(r"\s*([\w.-]+)\s*=\s*(.*?)\s*([;#].*)?")
_INI_SECTION = re.compile(r"\s*\[(.*)\].*")
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Setting(NamedTuple):
    name: str
    values: tuple[str, ...]


class Installation(NamedTuple):
    """What a llama-server's process shows of it."""

    files: ModelFiles | None = None  # None if one of them cannot be found
    slot_folder: Path | None = None
    projector_seen: bool = False


def read_installation(process: LocalProcess, model_path: str, context: int | None) -> Installation:
    """Return a server's files and folder. `model_path` is the one that it reports, which it may have downloaded."""
    settings = [*_from_config(process), *_from_environment(process), *from_arguments(process.arguments)]
    folders = [process.folder / value for value in _values_of(settings, "slot-save-path")]
    slot_folder = folders[-1] if folders else None
    model = process.folder / model_path
    try:
        named, described = describe(settings, process.folder)
        downloaded = []
        if _values_of(settings, *MODEL_FLAGS):
            named = [model, *named]
        else:  # the server writes these itself, after it has started
            downloaded = [model]
        projectors = []
        if downloaded and not _values_of(settings, *PROJECTOR_FLAGS, *PROJECTOR_URL_FLAGS):
            projectors = sorted(model.parent.glob("*mmproj*.gguf"))
        versions = tuple(map(FileVersion.of, _with_shards([*downloaded, *named, *projectors])))
        if _depends_on_context(model):
            described.append(context)
        read_at_start = [*_with_shards(named), *_config_files(process)]
        loaded = all(is_unchanged_since(path, process.started) for path in read_at_start)
    except OSError:
        return Installation(slot_folder=slot_folder)
    projector_seen = bool(projectors or _values_of(settings, *PROJECTOR_FLAGS))
    return Installation(ModelFiles(versions, tuple(described), loaded), slot_folder, projector_seen)


def from_arguments(arguments: Sequence[str]) -> list[Setting]:
    settings: list[Setting] = []
    for word in arguments:
        if _FLAG.fullmatch(word):
            settings.append(Setting(_plain(word), ()))
        elif settings:
            settings[-1] = Setting(settings[-1].name, (*settings[-1].values, word))
    return settings


def describe(settings: Sequence[Setting], folder: Path) -> tuple[list[Path], list[object]]:
    """Return the files that the settings which change a state name, and those settings without the files' paths.

    Raises FileNotFoundError if a file has gone.
    """
    files: list[Path] = []
    described: list[object] = []
    for name, values in settings:
        if HARMLESS.fullmatch(name.removeprefix("no-")):
            continue
        described.append(name)
        for item in (item for value in values for item in next(csv.reader([value.replace("\n", " ")]), [])):
            path, _, scale = item.partition(":") if name.endswith("-scaled") else (item, "", "")
            if (folder / path).is_file():
                files.append(folder / path)
                described.append(("file", scale))
            elif path.endswith(".gguf"):
                raise FileNotFoundError(path)
            else:
                described.append(item)
    return files, described


def _plain(name: str) -> str:
    return name.removeprefix(VARIABLE_PREFIX).lstrip("-").replace("_", "-").lower()


def _values_of(settings: Sequence[Setting], *names: str) -> list[str]:
    return [value for setting in settings if setting.name in names for value in setting.values]


def _from_environment(process: LocalProcess) -> Iterator[Setting]:
    for name, value in sorted(process.environ.items()):
        if name.startswith(VARIABLE_PREFIX):
            yield Setting(_plain(name), (value,))


def _config_files(process: LocalProcess) -> list[Path]:
    own = process.environ.get("XDG_CONFIG_HOME") or Path(process.environ.get("HOME", "/"), ".config")
    paths = [Path(folder, "llama.cpp", "config.ini") for folder in ("/etc", process.folder / own)]
    found = []
    for path in paths:
        with suppress(OSError):
            if path.is_file():
                found.append(path)
    return found


def _from_config(process: LocalProcess) -> Iterator[Setting]:
    for path in _config_files(process):
        section = "default"
        for line in path.read_text(errors="replace").splitlines():
            if heading := _INI_SECTION.fullmatch(line):
                section = heading[1].strip()
            elif section in ("*", "default") and (found := _INI_LINE.fullmatch(line)):
                yield Setting(_plain(found[1]), (found[2],))


def _with_shards(paths: Sequence[Path]) -> list[Path]:
    """Add the other parts of each file that is split."""
    found = []
    for path in paths:
        if split := _SHARD.fullmatch(path.name):
            numbers = range(1, int(split[2]) + 1)
            found += [path.with_name(f"{split[1]}-{number:05}-of-{split[2]}.gguf") for number in numbers]
        else:
            found.append(path)
    return found


def _depends_on_context(model: Path) -> bool:
    with model.open("rb") as file:
        return LONG_ROPE in file.read(HEADER_BYTES)
