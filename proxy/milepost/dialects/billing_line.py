"""The *billing line* with which Claude Code opens its system prompt.

    x-anthropic-billing-header: cc_version=2.1.9.a1b; cc_entrypoint=cli; cch=12345;

The *stamp*, `cch`, changes with every request, and the end of `cc_version` with every session.
A cached prompt is of no use beyond the first token that differs, so both cost a prefill.
"""

import re

PREFIX = "x-anthropic-billing-header:"
PREFIX_BYTES = PREFIX.encode()

_STEADY_STAMP = "cch=fffff"  # what llama.cpp writes in place of any other
_STAMP = re.compile(r"cch=.{5};", re.DOTALL)

# The line as it stands in a body, from the quote that opens its JSON string.
_LINE_IN_JSON = re.compile(b'"' + PREFIX_BYTES + rb'(?: *\w+=[^;"\\]*;)*')
_CHANGING_VALUE = re.compile(rb'\b(cc_version|cch)=[^;"\\]*')
_STEADY_VALUES = {b"cc_version": b"cc_version=0", b"cch": _STEADY_STAMP.encode()}


def with_steady_stamp(text: str) -> str:
    """Return a system prompt as llama.cpp renders it, which overwrites the billing line's stamp."""
    if not text.startswith(PREFIX):
        return text
    start = text.find("cch=")
    if start < 0:
        return text
    stamp = _STAMP.match(text, start)
    if stamp is None:
        return text
    return f"{text[:start]}{_STEADY_STAMP};{text[stamp.end() :]}"


def with_steady_values(body: bytes, system_prompt: slice) -> bytes:
    """Return a body with a fixed stamp and version, if the string at `system_prompt` has them."""
    line = _LINE_IN_JSON.match(body, system_prompt.start, system_prompt.stop)
    if line is None:
        return body
    steady_line = _CHANGING_VALUE.sub(lambda value: _STEADY_VALUES[value[1]], line[0])
    return body[: line.start()] + steady_line + body[line.end() :]
