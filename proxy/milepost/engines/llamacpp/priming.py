"""Have the engine take a checkpoint after Claude Code's tools, so that its sessions can share them.

Claude Code's system prompt differs between projects, and with its billing line between sessions. Most templates write
the tools before it, and they are over half of a first prompt. llama.cpp takes no checkpoint inside the system message,
but it takes one near the end of any prompt. So the client's request is first sent with nothing after its tools.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from milepost.core.protocols import StepFailed
from milepost.engines.base import Fields, whole_number
from milepost.engines.llamacpp.driver import LlamaDriver

_USAGE = re.compile(rb'"cache_read_input_tokens":(\d+),"input_tokens":(\d+)')


def tools_alone(fields: Fields) -> dict[str, Any] | None:
    """Return a Messages request cut after its tools, with no output. None if it lacks tools or a system prompt."""
    if not (fields.get("tools") and fields.get("system")):
        return None
    user = {"role": "user", "content": "."}  # most templates refuse a chat with none
    return {**fields, "system": ".", "messages": [user], "max_tokens": 1, "stream": False}


async def prime(driver: LlamaDriver, fields: Fields, slot: int | None) -> Callable[[bytes], bytes] | None:
    """Send a request cut after its tools, and give the correction for the real answer. None if that failed."""
    cut = (tools_alone(fields) or {}) | ({} if slot is None else {"id_slot": slot})
    try:
        answer = await driver.call("/v1/messages", cut)
    except StepFailed:
        return None
    cached = whole_number(answer.fields, "usage", "cache_read_input_tokens")
    return None if cached is None else partial(as_unprimed, cached=cached)


def as_unprimed(chunk: bytes, cached: int) -> bytes:
    """Correct the usage in part of an answer. The engine counts primed tokens as cached, but it had to prefill them."""

    def corrected(usage: re.Match[bytes]) -> bytes:
        reused = min(cached, int(usage[1]))
        return b'"cache_read_input_tokens":%d,"input_tokens":%d' % (reused, int(usage[1]) + int(usage[2]) - reused)

    return _USAGE.sub(corrected, chunk)
