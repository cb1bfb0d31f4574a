"""Finds what the tests and benchmarks need from outside Python: programs, and SmolLM2's files."""

import os
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "milepost"
LLAMA_CPP = CACHE / "llama-cpp-python-0.3.38"  # made by scripts/build-llama-server.sh
VLLM = CACHE / "vllm-0.32.0"  # made by scripts/install-vllm.sh
SGLANG = CACHE / "sglang-1.0.1"  # made by scripts/install-sglang.sh
KIT_TOOLS = CACHE / "kit-tools-1"  # made by scripts/install-kit-tools.sh
COMPOSE_TOOLS = CACHE / "compose-tools-1"  # made by scripts/install-compose-tools.sh
MLX_LM = CACHE / "mlx-lm-0.32.2"  # made by scripts/install-mlx-lm.sh
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Unavailable(Exception):
    """A program or a download cannot be had on this machine."""


def find_program(*names: str) -> str:
    """The first of `names` on PATH, or else among the programs that `make engines` installed."""
    for folders in (None, TOOLS / "engines" / "bin"):
        for name in names:
            if found := shutil.which(name, path=folders):
                return found
    raise Unavailable(f"{names[0]} is not on PATH")


def llama_server(old: bool = False) -> tuple[str, dict[str, str]]:
    """The path of today's llama-server, or with `old` of build 9222, and the environment that it needs.

    $MILEPOST_TEST_LLAMA_SERVER names another build in place of today's, such as one for a GPU.
    """
    if not old and (own := os.environ.get("MILEPOST_TEST_LLAMA_SERVER")):
        return own, {}
    program = (TOOLS / "engines" if old else LLAMA_CPP) / "bin" / "llama-server"
    if not program.exists():
        raise Unavailable(f"{'build 9222 of ' * old}llama-server is not installed; run `make engines`")
    libraries = dict.fromkeys(("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"), str(LLAMA_CPP / "lib"))
    return str(program), {} if old else libraries


def installed_program(environment: Path, name: str, make_target: str) -> Path:
    """Return a program of a virtual environment, provided that its install script ran to the end."""
    if not (environment / ".complete").exists():
        raise Unavailable(f"{environment.name} is not installed; run `make {make_target}`")
    return environment / "bin" / name


def kit_program(name: str) -> Path:
    """Return one of the programs with which `make kit` tests the chart, the alerts and the spans."""
    return installed_program(KIT_TOOLS, name, make_target="kit")


def chat_template(name: str) -> Path:
    """One of the chat templates that come with llama.cpp's source, by its file name without `.jinja`."""
    path = LLAMA_CPP / "templates" / f"{name}.jinja"
    if not path.exists():
        raise Unavailable(f"llama.cpp's template {name} is not installed; run `make engines`")
    return path


def smollm2_file(name: str) -> Path:
    try:
        return Path(hf_hub_download(SMOLLM2, name))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise Unavailable(f"could not download {name} of {SMOLLM2} ({type(error).__name__})") from error
