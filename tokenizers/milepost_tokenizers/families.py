"""The families of chat templates that llama.cpp treats specially, and how it recognises them."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    """What llama.cpp does for one family of templates. The default stands for any other."""

    name: Literal["", "gemma4", "harmony", "lfm2", "ministral"] = ""  # only if rendering differs
    # The text at which the engine sees a user's message start, and may take a checkpoint. It is
    # empty where the engine looks for none, and None where it is the template's own header.
    user_delimiter: str | None = None
    tool_delimiter: str = ""  # starts like a user's message, but is a tool's result


_ORDINARY = Family()
_UNDELIMITED = Family(user_delimiter="")
_GEMMA_4 = Family("gemma4", user_delimiter="<|turn>user")
_HARMONY = Family("harmony", user_delimiter="<|start|>user")
_LFM_2 = Family("lfm2", user_delimiter="")
_MINISTRAL = Family("ministral", user_delimiter="")
_QWEN = Family(
    user_delimiter="<|im_start|>user",
    tool_delimiter="<|im_start|>user\n<tool_response>",
)

# The texts that a template's source must all hold, in the order in which the engine tries them.
_FAMILIES = (
    (("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"), _ORDINARY),  # Mistral Small 3.2
    (("[SYSTEM_PROMPT]", "[TOOL_CALLS]", "[ARGS]"), _MINISTRAL),
    (("<|channel|>",), _HARMONY),  # gpt-oss
    ((">>>all", ">>>${recipient}"), _UNDELIMITED),  # Functionary 3.2
    (("<|tool_calls_section_begin|>", "<|tool_call_begin|>"), _UNDELIMITED),  # Kimi K2
    (("<|tool_list_start|>", "<|tool_list_end|>"), _LFM_2),
    (("List of tools: ",), _LFM_2),
    (("<|role_sep|>", "<|message_sep|>", "<|function_call|>"), _ORDINARY),  # GigaChat 3.1
    (("<|role_sep|>", "<|message_sep|>"), _UNDELIMITED),  # GigaChat 3
    (("'<|tool_call>call:'",), _GEMMA_4),
    (("Tool usage guidelines:", '<function name="', '<param name="'), _QWEN),  # MiniCPM5
    # Qwen's calls without their line breaks
    (("'<tool_call><function=' ~ tool_call.name ~ '>'",), _ORDINARY),
    (("<tool_call>", "<function=", "<parameter="), _QWEN),  # Qwen3-Coder, Qwen3.5, Nemotron 3 Nano
)


def family_of(source: str) -> Family:
    """Return the family of the template that has this source."""
    for signs, family in _FAMILIES:
        if all(sign in source for sign in signs):
            return family
    return _ORDINARY
