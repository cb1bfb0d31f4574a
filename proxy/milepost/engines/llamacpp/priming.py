"""Have the engine take a checkpoint after Claude Code's tools, so that its sessions can share them.

Claude Code's system prompt differs between projects, and with its billing line between sessions.
Most templates write the tools before it, and they are over half of a first prompt. llama.cpp takes
no checkpoint inside the system message, but it takes one near the end of any prompt. So the
client's request is first sent with nothing after its tools, as a *primer*.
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
    """Return the primer of a Messages request, or None if it lacks tools or a system prompt."""
    if not fields.get("tools") or not fields.get("system"):
        return None
    user = {"role": "user", "content": "."}  # most templates refuse a chat with none
    return {**fields, "system": ".", "messages": [user], "max_tokens": 1, "stream": False}


async def prime(
    driver: LlamaDriver,
    fields: Fields,
    slot: int | None,
) -> Callable[[bytes], bytes] | None:
    """Send a request's primer. Return the correction for the real answer, or None if it failed."""
    primer = tools_alone(fields) or {}
    if slot is not None:
        primer["id_slot"] = slot
    try:
        answer = await driver.call("/v1/messages", primer)
    except StepFailed:
        return None
    cached = whole_number(answer.fields, "usage", "cache_read_input_tokens")
    if cached is None:
        return None
    return partial(as_unprimed, cached=cached)


def as_unprimed(chunk: bytes, cached: int) -> bytes:
    """Return part of an answer with the usage that it would have had without a primer.

    The engine reports the primer as cached, but it had to prefill all but `cached` tokens of it.
    """

    def corrected(usage: re.Match[bytes]) -> bytes:
        reported_reuse = int(usage[1])
        prompt_tokens = reported_reuse + int(usage[2])
        reused = min(cached, reported_reuse)
        return b'"cache_read_input_tokens":%d,"input_tokens":%d' % (reused, prompt_tokens - reused)

    return _USAGE.sub(corrected, chunk)
