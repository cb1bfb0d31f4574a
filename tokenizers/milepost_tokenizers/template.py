"""A model's chat template, rendered as llama.cpp renders it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from milepost_tokenizers.normalise import Abilities, Message, joined, normalise
from milepost_tokenizers.sandbox import compile_template, strftime_now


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
    ) -> None:
        self.source, self.bos, self.eos = source, bos, eos
        try:
            self._template = compile_template(source)
        except Exception as error:
            raise RenderError(type(error).__name__) from None
        self._with_tools = ChatTemplate(tool_source, bos, eos) if tool_source else None
        self._abilities = abilities or Abilities.probed(self._try)
        self._developer_role = "<|channel|>" in source  # only gpt-oss tells a developer from the system

    def render(
        self, messages: Sequence[Message], tools: Sequence[Mapping[str, Any]] = (), options: Mapping[str, Any] = {}
    ) -> str:
        """`options` holds the request's fields that reach a template, such as `chat_template_kwargs`."""
        if tools and self._with_tools:
            return self._with_tools.render(messages, tools, options)
        try:
            variables, prefill = _variables(options), ""
            if tools:
                variables["tools"] = tools
            if messages[-1]["role"] == "assistant":  # the model is to continue this message, so it stays open
                messages, prefill = messages[:-1], joined(messages[-1].get("content"), "\n\n")
                variables["add_generation_prompt"] = True
            return self._render(normalise(messages, self._abilities, self._developer_role), variables) + prefill
        except Exception as error:
            raise RenderError(type(error).__name__) from None

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        return self._template.render({"bos_token": self.bos, "eos_token": self.eos, **variables, "messages": messages})

    def _try(self, messages: list[Message]) -> str:
        with suppress(Exception):
            return self._render(messages, _variables({"add_generation_prompt": False}))
        return ""


def _variables(options: Mapping[str, Any]) -> dict[str, Any]:
    variables = {
        "add_generation_prompt": options.get("add_generation_prompt", True),
        "enable_thinking": True,
        "date_string": strftime_now("%d %b %Y"),
        "datetime": strftime_now("%b %d %Y"),
        **options.get("chat_template_kwargs", {}),
    }
    if (effort := options.get("reasoning_effort")) == "none":
        variables["enable_thinking"] = False
    elif effort:
        variables["reasoning_effort"] = effort
    return variables
