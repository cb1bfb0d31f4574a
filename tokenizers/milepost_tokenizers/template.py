"""Render a model's chat template as llama.cpp renders it.

The engine first *normalises* the messages to what the template can take (`messages`). It then sets
the template's variables from the request, and runs the template in its own Jinja (`sandbox`).
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from milepost_tokenizers.families import family_of
from milepost_tokenizers.messages import (
    Abilities,
    Json,
    joined,
    memoised_tool,
    normalised,
    without_system_role,
)
from milepost_tokenizers.sandbox import Sandbox, strftime_now
from milepost_tokenizers.steps import Steps, finish

_OUTPUTS_PER_STEP = 256
_DATE_FORMATS = {"date_string": "%d %b %Y", "datetime": "%b %d %Y"}  # by the variable's name
# The names under which templates are told to drop earlier turns' reasoning.
_DROP_REASONING_NAMES = ("clear_thinking", "drop_thinking", "truncate_history_thinking")


class RenderError(Exception):
    """A template failed. Only the cause's type is named, since its message may quote the prompt."""


class Build(NamedTuple):
    """What a build of llama.cpp tells a template. The default is for engines that add nothing."""

    old: bool = False  # like build 9222, it knows neither deferred tools nor an effort of reasoning
    preserves_reasoning: bool = False  # unless a request says otherwise
    effort_levels: tuple[str, ...] = ()  # those that the template names

    @classmethod
    def of(cls, props: Json) -> "Build":
        """Return the build that gave these /props. Only newer ones list levels of effort there."""
        caps = props.get("chat_template_caps") or {}
        levels = caps.get("reasoning_effort_levels")
        if levels is None:
            return cls(old=True)
        return cls(preserves_reasoning=True, effort_levels=tuple(levels))


class Prepared(NamedTuple):
    """Tools and messages as the template sees them, from which the next turn can start."""

    tools: Sequence[Json] = ()
    messages: Sequence[Json] = ()


class ChatTemplate:
    """A compiled chat template. Making one, or rendering with it, may raise RenderError."""

    def __init__(
        self,
        source: str,
        bos: str = "",
        eos: str = "",
        *,
        abilities: Abilities | None = None,  # found by trying, if not given
        tool_source: str | None = None,  # some models have a second template, for chats with tools
        build: Build = Build(),  # noqa: B008
    ) -> None:
        self.source = source
        self.bos = bos
        self.eos = eos
        self._build = build
        try:
            self._template = Sandbox().from_string(source)
        except Exception as error:
            raise RenderError(type(error).__name__) from None
        self._date_variables = [name for name in _DATE_FORMATS if name in source]
        self._tool_template: ChatTemplate | None = None
        if tool_source:
            self._tool_template = ChatTemplate(tool_source, bos, eos, build=build)
        self._abilities = abilities or Abilities.probed(self._try_render)
        self._family = family_of(source)

    @classmethod
    def from_props(cls, props: Json) -> "ChatTemplate":
        """Return the template that llama.cpp's /props describes."""
        abilities = None
        caps = props.get("chat_template_caps")
        if caps:
            abilities = Abilities.from_caps(caps)
        return cls(
            source=props.get("chat_template") or "",
            bos=props.get("bos_token") or "",
            eos=props.get("eos_token") or "",
            abilities=abilities,
            tool_source=props.get("chat_template_tool_use"),
            build=Build.of(props),
        )

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] = (),
        options: Json | None = None,
    ) -> str:
        """Return a chat's prompt. `options` are request fields such as `chat_template_kwargs`."""
        text, _ = finish(self.render_in_steps(messages, tools, options or {}, known=Prepared()))
        return text

    def render_in_steps(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json],
        options: Json,
        *,
        known: Prepared,
    ) -> Steps[tuple[str, Prepared]]:
        """Return a chat's prompt, and its parts as they were prepared for the template.

        The `known` tools and first messages are not prepared again. The template still sees every
        message, because a later one can change how an earlier one is written.
        """
        if tools and self._tool_template is not None:
            steps = self._tool_template.render_in_steps(messages, tools, options, known=known)
            return (yield from steps)
        try:
            variables = _variables(options, self._build)
            if tools:
                tools = known.tools or [memoised_tool(tool) for tool in tools]
                variables["tools"] = tools
            reply_so_far = ""
            if messages[-1]["role"] == "assistant":  # the model is to continue it, so it stays open
                reply_so_far = joined(messages[-1].get("content"), "\n\n")
                messages = messages[:-1]
                variables["add_generation_prompt"] = True

            prepared = list(known.messages[: len(messages)])
            for message in messages[len(prepared) :]:
                prepared.append(normalised(message, self._abilities, self._family))
                yield
            shown = prepared
            if not self._abilities.system_role:
                shown = without_system_role(prepared)

            text = yield from self._run(shown, variables)
            if variables["add_generation_prompt"]:
                text += self._missing_reply_header(text)
            return text + reply_so_far, Prepared(tools, prepared)
        except Exception as error:
            raise RenderError(type(error).__name__) from None

    def _missing_reply_header(self, text: str) -> str:
        """Return the header that the engine adds where a template has opened no reply, or "".

        Gemma 4's template opens none after a reply that had both words and a call.
        """
        if self._family.name == "gemma4" and text.endswith("<turn|>\n"):
            return "<|turn>model\n"
        return ""

    def _run(self, messages: list[Json], variables: Json) -> Steps[str]:
        """Run the template on messages that are already in its form."""
        names: dict[str, Any] = {"bos_token": self.bos, "eos_token": self.eos}
        for name in self._date_variables:
            names[name] = strftime_now(_DATE_FORMATS[name])
        names.update(variables)
        names["messages"] = messages
        # This is Jinja's `generate`, without the cost of its wrapper for each output.
        outputs = self._template.root_render_func(self._template.new_context(names))
        parts = []
        while batch := list(islice(outputs, _OUTPUTS_PER_STEP)):
            parts += batch
            yield
        return "".join(parts)

    def _try_render(self, messages: list[Json]) -> str:
        """Return what the template writes for these very messages, or "" if it fails."""
        variables = _variables({"add_generation_prompt": False}, self._build)
        with suppress(Exception):
            return finish(self._run(messages, variables))
        return ""


def _variables(options: Json, build: Build) -> dict[str, Any]:
    """Return the variables that the engine sets for a template, besides the messages and tools."""
    variables = {
        "add_generation_prompt": options.get("add_generation_prompt", True),
        "enable_thinking": True,
    }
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

    # Templates have several names for these two settings. A request's own value for a name stands.
    if variables.get("reasoning_effort"):
        variables.setdefault("reasoning_strength", variables["reasoning_effort"])
    preserves = variables.get("preserve_reasoning")
    if isinstance(preserves, bool):
        variables.setdefault("preserve_thinking", preserves)
        for name in _DROP_REASONING_NAMES:
            variables.setdefault(name, not preserves)
    return variables
