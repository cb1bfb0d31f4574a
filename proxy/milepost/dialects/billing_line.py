"""The *billing line* with which Claude Code opens its system prompt.

    x-anthropic-billing-header: cc_version=2.1.9.a1b; cc_entrypoint=cli; cch=12345;

The *stamp*, `cch`, changes with every request, and the end of `cc_version` with every session.
A cached prompt is of no use beyond the first token that differs, so both cost a prefill.
"""

import re

PREFIX = "x-anthropic-billing-header:"
PREFIX_BYTES = PREFIX.encode()

_LINE = re.compile(PREFIX + r"(?: *\w+=[^;\n]*;?)*")
_STEADY_STAMP = "cch=fffff"  # what llama.cpp writes in place of any other
_STAMP = re.compile(r"cch=.{5};", re.DOTALL)

# The line as it stands in a body, from the quote that opens its JSON string.
_LINE_IN_JSON = re.compile(b'"' + PREFIX_BYTES + rb'(?: *\w+=[^;"\\]*;)*')
_CHANGING_VALUE = re.compile(rb'\b(cc_version|cch)=[^;"\\]*')
_STEADY_VALUES = {b"cc_version": b"cc_version=0", b"cch": _STEADY_STAMP.encode()}


def after_line(text: str) -> str | None:
    """Return the rest of a text that opens with the billing line, or None if it does not."""
    line = _LINE.match(text)
    if line is None:
        return None
    return text[line.end() :].removeprefix("\n")


def without_line(text: str) -> str:
    """Return a text without its first billing line, wherever that stands."""
    if PREFIX not in text:  # a plain search costs far less than the pattern
        return text
    return _LINE.sub("", text, count=1)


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


def with_steady_values(string: bytes) -> bytes:
    """Return a JSON string with a fixed stamp and version, if it starts with the billing line."""
    line = _LINE_IN_JSON.match(string)
    if line is None:
        return string
    steady_line = _CHANGING_VALUE.sub(lambda value: _STEADY_VALUES[value[1]], line[0])
    return steady_line + string[line.end() :]
