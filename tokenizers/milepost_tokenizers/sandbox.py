"""The dialect of Jinja that chat templates are written for, as llama.cpp runs it.

A template comes with a model, and so is not trusted. It runs in Jinja's sandbox.
"""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_MAYBE_FRACTION = re.compile(r"\d[.e][-+\d]")
# Strings are matched too, so that the numbers inside them are passed over.
_STRING_OR_FRACTION = re.compile(r'"(?:[^"\\]++|\\.)*+"|(?P<fraction>-?\d++[.e][-+e\d]+)')


class MemoDict(dict[str, Any]):
    """An object that remembers what `tojson` made of it, since every turn renders it again."""

    __slots__ = ("json_style", "json_text")
    json_style: object  # the arguments of `tojson`; both are unset until its first call
    json_text: str


def memoised(value: Any) -> Any:
    """Return a JSON object as a `MemoDict`, and any other value as it is."""
    if isinstance(value, dict):
        return MemoDict(value)
    return value


class _GenerationTag(Extension):
    """`{% generation %}`, which marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        """Return what the tag encloses."""
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment with the tags, filters and functions that chat templates expect."""

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.filters["tojson"] = _tojson
        self.globals.update(raise_exception=_raise_exception, strftime_now=strftime_now)

    def make_globals(self, d: Any) -> dict[str, Any]:
        """Return the globals as a plain dict. Every render walks it, and Jinja's map is slow."""
        return dict(super().make_globals(d))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Return an attribute for a template, without the sandbox's checks if it is plain data.

        Lookups such as `message.role` are most of a render.
        """
        kind = type(obj)
        is_json_object = kind is dict or kind is MemoDict
        if is_json_object and attribute not in _DICT_ATTRIBUTES:
            if attribute in obj:
                return obj[attribute]
            return self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            return getattr(obj, attribute, self.undefined(name=attribute))
        return super().getattr(obj, attribute)


def strftime_now(pattern: str) -> str:
    """Return the local time in a format, as templates do that put the date in a prompt."""
    return datetime.now().strftime(pattern)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Write JSON as llama.cpp does: keys in order, no HTML escaped, fractions to six digits."""
    style = (ensure_ascii, indent, separators, sort_keys)
    if type(value) is MemoDict and getattr(value, "json_style", None) == style:
        return value.json_text
    text = json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
    )
    if _MAYBE_FRACTION.search(text):
        text = _STRING_OR_FRACTION.sub(_shorten_fraction, text)
    if type(value) is MemoDict:
        value.json_text = text
        value.json_style = style
    return text


def _shorten_fraction(match: re.Match[str]) -> str:
    if match["fraction"] is None:
        return match[0]
    return f"{float(match['fraction']):g}"


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)
