"""Renders a model's chat template as llama.cpp renders it.

The engine first *normalises* the messages to what the template can take, and then runs the template in its own Jinja.
Both steps are followed here. A template comes with a model, so it runs in a sandbox.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from milepost_tokenizers.families import Family, family_of
from milepost_tokenizers.steps import Steps, finish

Json = Mapping[str, Any]

_OUTPUTS_PER_STEP = 256
_DATES = {"date_string": "%d %b %Y", "datetime": "%b %d %Y"}
_DROPS_REASONING = ("clear_thinking", "drop_thinking", "truncate_history_thinking")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset({"first", "last", "index", "index0"})
_MAYBE_FRACTION = re.compile(r"\d[.e][-+\d]")
_STRING_OR_FRACTION = re.compile(r'"(?:[^"\\]++|\\.)*+"|(-?\d++[.e][-+e\d]+)')


class RenderError(Exception):
    """A template failed. This names only the type of the cause, because its message may quote the prompt."""


class Build(NamedTuple):
    """What a build of llama.cpp hands to a template. The default is another engine, which adds nothing."""

    old: bool = False  # like build 9222, it knows neither deferred tools nor an effort of reasoning
    preserves_reasoning: bool = False  # unless a request says otherwise
    effort_levels: tuple[str, ...] = ()  # those that the template names

    @classmethod
    def of(cls, props: Json) -> "Build":
        """Tells the build from llama.cpp's /props, where only the newer ones list a template's levels of effort."""
        levels = (props.get("chat_template_caps") or {}).get("reasoning_effort_levels")
        if levels is None:
            return cls(old=True)
        return cls(preserves_reasoning=True, effort_levels=tuple(levels))


class Abilities(NamedTuple):
    """The forms of message that a template can take, under the names that llama.cpp gives them."""

    string_content: bool = True
    typed_content: bool = False
    system_role: bool = True
    object_arguments: bool = True

    @classmethod
    def probed(cls, render: Callable[[list[Json]], str]) -> "Abilities":
        """Finds them by trying. `render` gives an empty string where the template fails."""
        user = {"role": "user", "content": "Hello"}
        text = _WatchedText("probed text")
        string_content = text in render([{"role": "user", "content": text}])
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "probed value"}}}
        called = render([user, {"role": "assistant", "content": "", "tool_calls": [call]}])
        system = "probed rule" if string_content else [{"type": "text", "text": "probed rule"}]
        system_role = "probed rule" in render([{"role": "system", "content": system}, user])
        return cls(string_content, text.iterated or not string_content, system_role, "probed value" in called)


class _WatchedText(str):
    iterated = False

    def __iter__(self) -> Iterator[str]:
        self.iterated = True
        return super().__iter__()


class Prepared(NamedTuple):
    """Tools and messages as the template sees them. A conversation's next turn can start from these."""

    tools: Sequence[Json] = ()
    messages: Sequence[Json] = ()


class ChatTemplate:
    def __init__(
        self,
        source: str,
        bos: str = "",
        eos: str = "",
        *,
        abilities: Abilities | None = None,
        tool_source: str | None = None,  # some models have a second template, for requests with tools
        build: Build = Build(),  # noqa: B008
    ) -> None:
        self.source, self.bos, self.eos, self._build = source, bos, eos, build
        try:
            self._template = _Sandbox().from_string(source)
        except Exception as error:
            raise RenderError(type(error).__name__) from None
        self._dates = {name: pattern for name, pattern in _DATES.items() if name in source}
        self._with_tools = ChatTemplate(tool_source, bos, eos, build=build) if tool_source else None
        self._abilities = abilities or Abilities.probed(self._try)
        self._family = family_of(source)

    @classmethod
    def from_props(cls, props: Json) -> "ChatTemplate":
        """Returns the template that llama.cpp's /props describes."""
        source, bos, eos = (props.get(name) or "" for name in ("chat_template", "bos_token", "eos_token"))
        caps, abilities = props.get("chat_template_caps"), None
        if caps:
            defaults = Abilities()._asdict()
            abilities = Abilities(*(bool(caps.get(f"supports_{name}", defaults[name])) for name in defaults))
        tool_source = props.get("chat_template_tool_use")
        return cls(source, bos, eos, abilities=abilities, tool_source=tool_source, build=Build.of(props))

    def render(self, messages: Sequence[Json], tools: Sequence[Json] = (), options: Json | None = None) -> str:
        """Returns the prompt. `options` holds the fields that reach a template, such as `chat_template_kwargs`."""
        return finish(self.render_in_steps(messages, tools, options or {}, known=Prepared()))[0]

    def render_in_steps(
        self, messages: Sequence[Json], tools: Sequence[Json], options: Json, *, known: Prepared
    ) -> Steps[tuple[str, Prepared]]:
        """Renders a chat whose tools and first messages are already `known`.

        The template still sees every message, because a later one can change how an earlier one is written.
        """
        if tools and self._with_tools:
            return (yield from self._with_tools.render_in_steps(messages, tools, options, known=known))
        try:
            variables, continued = _variables(options, self._build), ""
            if tools:
                variables["tools"] = tools = known.tools or [_steady_tool(tool) for tool in tools]
            if messages[-1]["role"] == "assistant":  # the model is to continue this message, so it stays open
                messages, continued = messages[:-1], joined(messages[-1].get("content"), "\n\n")
                variables["add_generation_prompt"] = True
            ready = list(known.messages[: len(messages)])
            for message in messages[len(ready) :]:
                ready.append(_normalised(message, self._abilities, self._family))
                yield
            text = yield from self._render(ready if self._abilities.system_role else _folded(ready), variables)
            if self._family.name == "gemma4" and variables["add_generation_prompt"] and text.endswith("<turn|>\n"):
                text += "<|turn>model\n"  # its template opens no reply after one that had both words and a call
            return text + continued, Prepared(tools, ready)
        except Exception as error:
            raise RenderError(type(error).__name__) from None

    def _render(self, messages: list[Json], variables: Json) -> Steps[str]:
        dates = {name: _strftime_now(pattern) for name, pattern in self._dates.items()}
        names = {"bos_token": self.bos, "eos_token": self.eos, **dates, **variables, "messages": messages}
        context = self._template.new_context(names)
        outputs, parts = self._template.root_render_func(context), []  # `generate`, without its wrapper
        while batch := list(islice(outputs, _OUTPUTS_PER_STEP)):
            parts += batch
            yield
        return "".join(parts)

    def _try(self, messages: list[Json]) -> str:
        with suppress(Exception):
            return finish(self._render(messages, _variables({"add_generation_prompt": False}, self._build)))
        return ""


def _variables(options: Json, build: Build) -> dict[str, Any]:
    """Returns the variables that the engine sets for a template, besides the messages and tools."""
    variables = {"add_generation_prompt": options.get("add_generation_prompt", True), "enable_thinking": True}
    if build.preserves_reasoning:
        variables["preserve_reasoning"] = True
    variables.update(options.get("chat_template_kwargs", {}))
    if build.old:
        return variables
    effort = options.get("reasoning_effort")
    if effort:
        variables["reasoning_effort"] = effort
    if effort == "none":
        variables["enable_thinking"] = False
        if effort not in build.effort_levels:
            del variables["reasoning_effort"]
    # Templates have several names for each of these two settings. A request's own value for a name stands.
    if variables.get("reasoning_effort"):
        variables.setdefault("reasoning_strength", variables["reasoning_effort"])
    preserve = variables.get("preserve_reasoning")
    if isinstance(preserve, bool):
        variables = {"preserve_thinking": preserve, **dict.fromkeys(_DROPS_REASONING, not preserve), **variables}
    return variables


def joined(content: Any, separator: str) -> str:
    """Returns a message's content as one text."""
    if isinstance(content, str):
        return content
    text = ""
    for part in content or ():
        if part["type"] == "text":
            text += separator + part["text"] if text else part["text"]
    return text


def _folded(messages: list[Json]) -> list[Json]:
    """Moves the system prompt to the start of the next message, for a template that has no system role."""
    if not messages or messages[0]["role"] != "system":
        return messages
    if len(messages) == 1:
        return []
    system, first, *rest = messages
    lead = joined(system["content"], "\n") + "\n"
    content = first["content"]
    content = lead + content if isinstance(content, str) else [{"type": "text", "text": lead}, *content]
    return [{**first, "content": content}, *rest]


def _normalised(source: Json, abilities: Abilities, family: Family) -> Json:
    """Returns a message in the form that the template can take."""
    content = source.get("content") or ""
    if not abilities.typed_content:
        content = joined(content, "\n")
    elif not abilities.string_content and isinstance(content, str):
        content = [{"type": "text", "text": content}]
    role = "system" if source["role"] == "developer" and family.name != "harmony" else source["role"]
    message = {"role": role, "content": content}
    for field in ("reasoning_content", "name", "tool_call_id"):
        if source.get(field):
            message[field] = source[field]
    if calls := source.get("tool_calls"):
        message["tool_calls"] = list(map(_with_parsed_arguments, calls)) if abilities.object_arguments else calls

    # Some families look for reasoning under another name, or among the parts of the content.
    reasoning = message.get("reasoning_content")
    if family.name == "ministral" and role in ("system", "assistant"):
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts] if reasoning else parts
        message.pop("reasoning_content", None)
    elif reasoning and family.name in ("harmony", "lfm2"):
        message["thinking"] = reasoning
        if family.name == "harmony" and "tool_calls" in message:
            del message["content"]
    return message


def _with_parsed_arguments(call: Json) -> Json:
    function = call["function"]
    return {**call, "function": {**function, "arguments": _steady(json.loads(function["arguments"]))}}


class _Steady(dict[str, Any]):
    """An object that every turn of a conversation renders again, and so remembers what `tojson` made of it."""

    __slots__ = ("written",)
    written: tuple[object, str]  # the style that was asked for, and the text


def _steady(value: Any) -> Any:
    return _Steady(value) if isinstance(value, dict) else value


def _steady_tool(tool: Json) -> _Steady:
    return _Steady({name: _steady(value) for name, value in tool.items()})


class _Generation(Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The Jinja that chat templates are written for."""

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        self.filters["tojson"] = _tojson
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def make_globals(self, d: Any) -> dict[str, Any]:
        """Returns a plain dict, since every render walks it and Jinja's own chain of maps is slow to walk."""
        return dict(super().make_globals(d))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Skips the sandbox's checks for plain data such as `message.role`, which is most of a render."""
        kind = type(obj)
        if (kind is dict or kind is _Steady) and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if kind is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(obj, attribute)
        if kind is Namespace and not attribute.startswith("_"):
            return getattr(obj, attribute, self.undefined(name=attribute))
        return super().getattr(obj, attribute)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Writes JSON as llama.cpp does: keys in their order, no HTML escaped, and fractions to six digits."""
    asked = (ensure_ascii, indent, separators, sort_keys)
    if type(value) is _Steady and hasattr(value, "written") and value.written[0] == asked:
        return value.written[1]
    text = json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if _MAYBE_FRACTION.search(text):
        text = _STRING_OR_FRACTION.sub(lambda found: f"{float(found[1]):g}" if found[1] else found[0], text)
    if type(value) is _Steady:
        value.written = (asked, text)
    return text


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
