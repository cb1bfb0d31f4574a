"""The paced engine: today's llama-server, with its arithmetic replaced by a wait of a chosen length.

Slots, checkpoints, the prompt cache and slot files stay real. A prefill then takes as long on any machine, and costs
almost no CPU. Every reply is one word over and over, so it says nothing about answers. `paced.c` has the formula.

    LlamaServer("hybrid", folder=folder, pace=Pace(prefill=500))
    RunServer(llama_command("-m", model), folder=folder, env=Pace(prefill=500).environment())
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from rig.tools import LLAMA_CPP, Unavailable, find_program, llama_server

SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Pace:
    """How fast the paced engine works. The default is the pace of the fastest home cards."""

    prefill: float = 4400  # tokens a second, at the start of a prompt
    step_ms: float = 10  # for each batch, and so for each token of output

    def environment(self) -> dict[str, str]:
        """Return the variables that make a llama-server keep this pace."""
        return {
            "LD_PRELOAD": str(paced_library()),
            "PACED_PREFILL": str(self.prefill),
            "PACED_STEP_MS": str(self.step_ms),
        }


def paced_library() -> Path:
    """Return `paced.c` as a shared library. It is compiled once for each version of the source, beside the engine."""
    if sys.platform != "linux":
        raise Unavailable("the paced engine needs Linux")
    llama_server()  # its headers come with it
    library = LLAMA_CPP / f"paced-{xxh3_64_hexdigest(SOURCE.read_bytes())}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}.part")  # two tests may build it at once
        compiler = find_program("cc", "gcc", "clang")
        subprocess.run(
            [compiler, "-O2", "-shared", "-fPIC", "-I", LLAMA_CPP / "include", SOURCE, "-o", draft], check=True
        )
        draft.replace(library)
    return library
