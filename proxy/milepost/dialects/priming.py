"""Have the engine take a checkpoint after Claude Code's tools, so that its sessions can share them.

Claude Code's system prompt opens with a line that differs in each session. Most templates write the tools before it,
and they are over half of a first prompt. llama.cpp takes no checkpoint inside the system message, but it takes one near
the end of any prompt. So the client's request is first sent with nothing after its tools.
"""

import re
from collections.abc import Mapping
from typing import Any

from milepost.dialects.messages import BILLING_HEADER

PATH = "/v1/messages"
_USAGE = re.compile(rb'"cache_read_input_tokens":(\d+),"input_tokens":(\d+)')


def tools_alone(dialect: str, fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Give a request cut after its tools, with no output. None unless its system prompt is Claude Code's."""
    system = fields.get("system")
    first = system[0].get("text") if isinstance(system, list) and system and isinstance(system[0], dict) else system
    if (
        dialect != "messages"
        or not fields.get("tools")
        or not (isinstance(first, str) and first.startswith(BILLING_HEADER))
    ):
        return None
    # Most templates refuse a chat with no user.
    return {
        **fields,
        "system": BILLING_HEADER,
        "messages": [{"role": "user", "content": "."}],
        "max_tokens": 1,
        "stream": False,
    }


def as_unprimed(chunk: bytes, cached: int) -> bytes:
    """Correct the usage in part of an answer. The engine counts primed tokens as cached, but it had to prefill them."""

    def corrected(usage: re.Match[bytes]) -> bytes:
        reused = min(cached, int(usage[1]))
        return b'"cache_read_input_tokens":%d,"input_tokens":%d' % (reused, int(usage[1]) + int(usage[2]) - reused)

    return _USAGE.sub(corrected, chunk)
