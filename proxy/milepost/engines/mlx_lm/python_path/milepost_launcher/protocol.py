"""The names that Milepost and the launcher agree on. Both import this module."""

from dataclasses import dataclass

KEY_VARIABLE = "MILEPOST_ENGINE_KEY"
FOLDER_VARIABLE = "MILEPOST_SLOT_FOLDER"  # without it, nothing is saved

SLOT_FIELD = "milepost_slot"  # in the body of a request for a completion
N_SLOTS = 64
MAX_CHECKPOINTS = 5  # in a file

# Milepost's own calls are POSTs with the key in this field of their body. A client's request gets
# the key as a header when it is relayed, so that alone would not tell the two apart.
KEY_FIELD = "key"
STATUS_PATH = "/launcher"
MARKER_PATH = "/launcher/marker"
SLOTS_PATH = "/slots"  # their lengths; under it are llama.cpp's routes to save and restore one


@dataclass(frozen=True)
class Status:
    """What the launcher says of itself, and of the model that the server was started with."""

    instance: str = ""  # names the process
    reason: str = ""  # why it saves nothing; empty if it does
    identity: str = ""  # of the model's files, and of the flags that change its state
    rewinds: bool = False  # its state can be taken back to any token
    batches: bool = True  # otherwise a request leaves no entry but the one at its end
    token_bytes: int = 0
    state_bytes: int = 0  # of the layers that keep a state of fixed size
