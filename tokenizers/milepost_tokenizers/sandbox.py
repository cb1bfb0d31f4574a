"""The Jinja that chat templates are written for. A template comes with a model, so it runs in a sandbox."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_MAYBE_FRACTION = re.compile(r"\d[.e][-+\d]")
_STRING_OR_FRACTION = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?\d++[.e][-+e\d]+)')


class Steady(dict[str, Any]):
    """An object that every turn of a conversation renders again, and so remembers what `tojson` made of it."""

    __slots__ = ("_json",)
    _json: tuple[object, str]

    @classmethod
    def of(cls, value: Any) -> Any:
        return cls(value) if isinstance(value, dict) else value


class _Generation(Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Most of a render is `message.role` and the like, which are plain data and need none of the checks."""
        kind = type(obj)
        if (kind is dict or kind is Steady) and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            return getattr(obj, attribute, self.undefined(name=attribute))
        return super().getattr(obj, attribute)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter this keeps key order and escapes no HTML. Fractions get llama.cpp's six digits."""
    style = (ensure_ascii, indent, separators, sort_keys)
    if type(value) is not Steady:
        return _dumps(value, *style)
    if getattr(value, "_json", (None,))[0] != style:
        value._json = (style, _dumps(value, *style))
    return value._json[1]


def _dumps(
    value: Any, ensure_ascii: bool, indent: int | None, separators: tuple[str, str] | None, sort_keys: bool
) -> str:
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if not _MAYBE_FRACTION.search(text):
        return text
    return _STRING_OR_FRACTION.sub(lambda found: f"{float(found[1]):g}" if found[1] else found[0], text)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters["tojson"] = _tojson
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=strftime_now)
    return sandbox.from_string(source)
