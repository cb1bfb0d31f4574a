"""What a resumed turn may cost on a real llama-server, by the engine's rule for checkpoints."""

from rig.agents import FRAME_TOKENS

SHORTEST_USER_MESSAGE = 70 + FRAME_TOKENS  # as `extended(chat, 100)` adds


def resumed_limit(new_tokens):
    """Give a prefill that only a turn resumed from its predecessor's end stays under.

    llama.cpp takes a checkpoint a few tokens before a prompt's end. The one before that is no later than the start of
    the last user message, or 516 tokens before the end, so falling back to it costs a whole message more.
    """
    return new_tokens + SHORTEST_USER_MESSAGE
