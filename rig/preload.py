"""Compile the small C libraries that the rig loads into a server with LD_PRELOAD."""

import os
import subprocess
import sys
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from rig.tools import LLAMA_CPP, Unavailable, find_program, llama_server


def shared_library(source: Path) -> Path:
    """Return a C file as a shared library. It is compiled once for each version of the source, beside the engine."""
    if sys.platform != "linux":
        raise Unavailable(f"{source.name} needs Linux")
    llama_server()  # its headers come with it
    library = LLAMA_CPP / f"{source.stem}-{xxh3_64_hexdigest(source.read_bytes())}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}.part")  # two tests may build it at once
        compiler = find_program("cc", "gcc", "clang")
        subprocess.run(
            [compiler, "-O2", "-shared", "-fPIC", "-I", LLAMA_CPP / "include", source, "-o", draft], check=True
        )
        draft.replace(library)
    return library
