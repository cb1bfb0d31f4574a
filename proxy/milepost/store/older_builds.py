"""The two rules for llama.cpp builds whose slot files hold no checkpoints, on a model that cannot rewind."""

from milepost.core.prompt import Prompt
from milepost.core.slot_files import Capabilities, SlotFile


def scrubs_before_restore(capabilities: Capabilities) -> bool:
    """Tell whether a restored slot would keep the checkpoints of the session before it, for a branch to resume from."""
    return capabilities.erases and capabilities.resumes == "end"


def may_restore(capabilities: Capabilities, file: SlotFile, prompt: Prompt) -> bool:
    """Allow only a prompt that is longer than the file, since one that the slot holds in full aborts the server."""
    if not scrubs_before_restore(capabilities):
        return True
    return prompt.tokens > file.tokens and len(prompt.keys) > len(file.entry.prompt.keys)
