"""The families of templates that llama.cpp treats in a way of their own. It tells them by their source."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    """What llama.cpp does for one family. The default stands for any other template."""

    name: Literal["", "gemma4", "harmony", "lfm2", "ministral"] = ""  # only where the rendering differs
    # The text at which the engine sees a user's message start, and may take a checkpoint. It is empty where the engine
    # looks for none, and None where it is the template's own header.
    user_delimiter: str | None = None
    tool_delimiter: str = ""  # starts like a user's message, and is none


_QWEN = Family("", "<|im_start|>user", "<|im_start|>user\n<tool_response>")
# What each source holds, in the order in which the engine tries them.
_FAMILIES = (
    (("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), Family()),  # Mistral Small 3.2
    (("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"), Family("ministral", "")),
    (("<|channel|>",), Family("harmony", "<|start|>user")),  # gpt-oss
    ((">>>all", ">>>${recipient}"), Family("", "")),  # Functionary 3.2
    (("<|tool_calls_section_begin|>", "<|tool_call_begin|>"), Family("", "")),  # Kimi K2
    (("<|tool_list_start|>", "<|tool_list_end|>"), Family("lfm2", "")),
    (("List of tools: ",), Family("lfm2", "")),
    (("<|role_sep|>", "<|message_sep|>", "<|function_call|>"), Family()),  # GigaChat 3.1
    (("<|role_sep|>", "<|message_sep|>"), Family("", "")),  # GigaChat 3
    (("'<|tool_call>call:'",), Family("gemma4", "<|turn>user")),
    (("Tool usage guidelines:", '<function name="', '<param name="'), _QWEN),  # MiniCPM5
    (("'<tool_call><function=' ~ tool_call.name ~ '>'",), Family()),  # Qwen's calls without their line breaks
    (("<tool_call>", "<function=", "<parameter="), _QWEN),  # Qwen3-Coder, Qwen3.5, Nemotron 3 Nano
)


def family_of(source: str) -> Family:
    return next((family for signs, family in _FAMILIES if all(sign in source for sign in signs)), Family())
