"""The two rules for llama.cpp builds whose slot files hold no checkpoints, on a model that cannot rewind."""

from milepost.core.compat import Capabilities
from milepost.core.prompt import Prompt
from milepost.store.files import SlotFile


def scrubs_before_restore(capabilities: Capabilities) -> bool:
    """A restored slot would keep the checkpoints of the conversation before it, and a branch would resume from one."""
    return capabilities.erases and capabilities.resumes == "end"


def may_restore(capabilities: Capabilities, file: SlotFile, prompt: Prompt) -> bool:
    """A prompt that the slot holds in full aborts the server, so it must be strictly longer than the file."""
    if not scrubs_before_restore(capabilities):
        return True
    return prompt.tokens > file.tokens and len(prompt.keys) > len(file.entry.prompt.keys)
