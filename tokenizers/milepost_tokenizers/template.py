"""A model's chat template, rendered as llama.cpp renders it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from milepost_tokenizers.build import Build
from milepost_tokenizers.families import family_of
from milepost_tokenizers.normalise import Abilities, Message, folded, joined, normalise
from milepost_tokenizers.sandbox import Steady, compile_template, strftime_now
from milepost_tokenizers.steps import Steps, finish

_OUTPUTS_PER_STEP = 256
_DROPS_REASONING = ("clear_thinking", "drop_thinking", "truncate_history_thinking")


class Prepared(NamedTuple):
    """Tools and messages as the template sees them. A conversation's next turn can start from these."""

    tools: Sequence[Mapping[str, Any]] = ()
    messages: Sequence[Message] = ()

    def cut(self, messages: int) -> "Prepared":
        return Prepared(self.tools, self.messages[:messages])


class RenderError(Exception):
    """Names only the type of the cause, because a template's own message may quote the prompt."""


class ChatTemplate:
    def __init__(
        self,
        source: str,
        bos: str = "",
        eos: str = "",
        abilities: Abilities | None = None,
        tool_source: str | None = None,  # some models have a second template, for requests with tools
        build: Build = Build(),  # noqa: B008
    ) -> None:
        self.source, self.bos, self.eos, self.build = source, bos, eos, build
        try:
            self._template = compile_template(source)
        except Exception as error:
            raise RenderError(type(error).__name__) from None
        self._with_tools = ChatTemplate(tool_source, bos, eos, build=build) if tool_source else None
        self._abilities = abilities or Abilities.probed(self._try)
        self._family = family_of(source)

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = (), options: Mapping[str, Any] = {}
    ) -> str:
        """`options` holds the request's fields that reach a template, such as `chat_template_kwargs`."""
        return finish(self.render_in_steps(messages, tools, options, Prepared()))[0]

    def render_in_steps(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
        known: Prepared,  # of these same tools and the first of these messages
    ) -> Steps[tuple[str, Prepared]]:
        """The template always sees every message, because a later one can change how an earlier one is written."""
        if tools and self._with_tools:
            return (yield from self._with_tools.render_in_steps(messages, tools, options, known))
        try:
            variables, prefill = _variables(options, self.build), ""
            if tools:
                variables["tools"] = tools = known.tools or [_steady_tool(tool) for tool in tools]
            if messages[-1]["role"] == "assistant":  # the model is to continue this message, so it stays open
                messages, prefill = messages[:-1], joined(messages[-1].get("content"), "\n\n")
                variables["add_generation_prompt"] = True
            ready = list(known.messages[: len(messages)])
            for message in messages[len(ready) :]:
                ready.append(normalise(message, self._abilities, self._family))
                yield
            text = yield from self._render(folded(ready, self._abilities), variables)
            if self._family.name == "gemma4" and variables["add_generation_prompt"] and text.endswith("<turn|>\n"):
                text += "<|turn>model\n"  # its template opens no reply after one that had both words and a call
            return text + prefill, Prepared(tools, ready)
        except Exception as error:
            raise RenderError(type(error).__name__) from None

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> Steps[str]:
        tokens = {"bos_token": self.bos, "eos_token": self.eos}
        context = self._template.new_context({**tokens, **variables, "messages": messages})
        outputs, parts = self._template.root_render_func(context), []  # `generate`, without its wrapper
        while batch := list(islice(outputs, _OUTPUTS_PER_STEP)):
            parts += batch
            yield
        return "".join(parts)

    def _try(self, messages: list[Message]) -> str:
        with suppress(Exception):
            return finish(self._render(messages, _variables({"add_generation_prompt": False}, self.build)))
        return ""


def _steady_tool(tool: Mapping[str, Any]) -> Steady:
    return Steady({name: Steady.of(value) for name, value in tool.items()})


def _variables(options: Mapping[str, Any], build: Build) -> dict[str, Any]:
    variables = {
        "add_generation_prompt": options.get("add_generation_prompt", True),
        "enable_thinking": True,
        "date_string": strftime_now("%d %b %Y"),
        "datetime": strftime_now("%b %d %Y"),
        **({"preserve_reasoning": True} if build.preserves_reasoning else {}),
        **options.get("chat_template_kwargs", {}),
    }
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
    if isinstance(preserve := variables.get("preserve_reasoning"), bool):
        variables = {"preserve_thinking": preserve, **dict.fromkeys(_DROPS_REASONING, not preserve), **variables}
    return variables
