"""Two rules for llama.cpp builds whose files hold no checkpoints, on models that cannot rewind."""

from milepost.core.prompt import Prompt
from milepost.core.slot_files import Capabilities, SlotFile


def scrubs_before_restore(capabilities: Capabilities) -> bool:
    """Tell whether a slot must be scrubbed before a restore.

    It would keep the checkpoints of the conversation before, and a branch could resume from one.
    """
    return capabilities.erases and capabilities.resumes == "end"


def may_restore(capabilities: Capabilities, file: SlotFile, prompt: Prompt) -> bool:
    """Tell whether a file is safe to restore for a prompt.

    On those builds the prompt must be longer than the file, since one that the slot holds in full
    aborts the server.
    """
    if not scrubs_before_restore(capabilities):
        return True
    return prompt.tokens > file.tokens and len(prompt.keys) > len(file.entry.prompt.keys)
