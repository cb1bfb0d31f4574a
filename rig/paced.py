"""The paced engine: today's llama-server, with its arithmetic replaced by a wait of a chosen length.

Slots, checkpoints, the prompt cache and slot files stay real. A prefill then takes as long on any machine, and costs
almost no CPU. Every reply is one word over and over, so it says nothing about answers. `paced.c` has the formula.

    LlamaServer("hybrid", folder=folder, pace=Pace(prefill=500))
    RunServer(llama_command("-m", model), folder=folder, env=Pace(prefill=500).environment())
"""

from dataclasses import dataclass
from pathlib import Path

from rig.preload import shared_library

SOURCE = Path(__file__).with_suffix(".c")


@dataclass(frozen=True)
class Pace:
    """How fast the paced engine works. The default is the pace of the fastest home cards."""

    prefill: float = 4400  # tokens a second, at the start of a prompt
    step_ms: float = 10  # for each batch, and so for each token of output

    def environment(self) -> dict[str, str]:
        """Return the variables that make a llama-server keep this pace."""
        return {
            "LD_PRELOAD": str(shared_library(SOURCE)),
            "PACED_PREFILL": str(self.prefill),
            "PACED_STEP_MS": str(self.step_ms),
        }
