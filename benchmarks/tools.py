"""Finds what the tests and benchmarks need from outside Python: programs, and SmolLM2's files."""

import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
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


def smollm2_file(name: str) -> Path:
    try:
        return Path(hf_hub_download(SMOLLM2, name))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise Unavailable(f"could not download {name} of {SMOLLM2} ({type(error).__name__})") from error
