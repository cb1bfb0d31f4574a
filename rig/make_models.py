"""Write GGUF models that make a real llama-server usable without downloading a large one.

    python -m rig.make_models [KIND ...]

attention, hybrid and window are tiny and have random weights. They talk
nonsense, but llama-server caches them exactly as it caches a large model of the
same kind: trimmable, recurrent + attention, and sliding-window.
hybrid-scale has a real hybrid model's proportions at an eighth of the length.
hybrid-27b, hybrid-9b and attention-8b are full-size (4 to 15 GB), for a GPU.
thin-35b, thin-27b and thin-8b have a full-size cache and almost no weights, for rig.paced.
smollm2 is the real SmolLM2-135M-Instruct, for readable answers.
Each is made once, in $MILEPOST_TEST_MODELS or .tools/models.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rig.models.adapter import write_adapter
from rig.models.projector import write_projector
from rig.models.sized import SHAPES, write_sized
from rig.models.smollm2 import write_smollm2
from rig.models.tiny import ARCHITECTURES, write_tiny
from rig.models.tokenizer import TOOL_TEMPLATE, write_hf_tokenizer
from rig.tools import TOOLS

__all__ = [
    "ARCHITECTURES",
    "KINDS",
    "TOOL_TEMPLATE",
    "adapter_path",
    "model_path",
    "projector_path",
    "write_hf_tokenizer",
]

Writer = Callable[[Path], None]
WRITERS: dict[str, Writer] = {
    **{kind: partial(write_tiny, kind=kind) for kind in ARCHITECTURES},
    **{kind: partial(write_sized, shape=shape) for kind, shape in SHAPES.items()},
    "smollm2": write_smollm2,
}
KINDS = tuple(WRITERS)


def model_path(kind: str) -> Path:
    """Return the file of the model of one of the `KINDS`."""
    return _made_once(kind, WRITERS[kind])


def adapter_path(kind: str) -> Path:
    """Return a LoRA adapter for the tiny model of this kind, to be passed to `--lora`."""
    return _made_once(f"{kind}-lora", partial(write_adapter, kind=kind))


def projector_path() -> Path:
    """Return a projector that fits each of the tiny models, to be passed to `--mmproj`."""
    return _made_once("mmproj", write_projector)


def _made_once(name: str, write: Writer) -> Path:
    """Return the absolute path of the file with this name, and write the file if this is its first use."""
    folder = Path(os.environ.get("MILEPOST_TEST_MODELS") or TOOLS / "models").absolute()
    path = folder / f"{name}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        # An interrupted or concurrent run must never leave half a model under the real name.
        draft = path.with_suffix(f".{os.getpid()}.part")
        try:
            write(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", default=list(ARCHITECTURES))
    for kind in parser.parse_args().kinds:
        if kind not in KINDS:
            parser.error(f"unknown model {kind!r}: choose from {', '.join(KINDS)}")
        print(model_path(kind))


if __name__ == "__main__":
    main()
