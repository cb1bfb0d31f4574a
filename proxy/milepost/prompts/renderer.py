"""Write a chat as the text that the engine will prefill.

Milepost's own rendering is fast, and the engine's is right by definition. So where the engine can
render, it renders the first request of each *shape*, and Milepost renders the later ones if the two
agreed. Chats have one shape if they should take the same branches in the template and the engine.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from cachetools import LRUCache

from milepost.dialects import Chat
from milepost.dialects.request import Json, Message
from milepost.prompts.splicing import Gap, Splice, gap_in
from milepost_tokenizers.engine import EngineTokenizer
from milepost_tokenizers.messages import joined
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.template import Build, ChatTemplate, Prepared, RenderError

_MAX_SHAPES = 2048


class Rendering(NamedTuple):
    """A rendered text, with what the conversation's next turn can take from it."""

    text: str = ""
    prepared: Prepared = Prepared()
    kinds: Sequence[int] = ()  # of each message; see `_kind_of`
    splice: Splice | None = None  # set if the next turn may be rendered from an excerpt
    kept_characters: int = 0  # at the start of the text, which are known to be the earlier turn's


class Renderer:
    """Renders one model's chats, with a local template, with the engine, or with both.

    `engine` serves `/apply-template`. `build` says how this llama.cpp treats its templates.
    """

    def __init__(
        self,
        template: ChatTemplate | None,
        engine: EngineTokenizer | None,
        build: Build,
    ) -> None:
        self.template = template
        # The tokenizer adds this text itself, so a template's own is dropped. `loading` finds it.
        self.added_bos = ""
        self._engine = engine
        self._build = build
        self._agreement_by_shape: LRUCache[int, bool] = LRUCache(_MAX_SHAPES)

    async def render(
        self,
        chat: Chat,
        *,
        settings: int,
        earlier: Rendering,
        kept: int,
    ) -> Rendering:
        """Render a chat whose tools and first `kept` messages are the `earlier` rendering's.

        `settings` is a hash of the chat's tools and options.
        """
        if self._build.old:
            chat = await sliced(_without_deferred_tools(chat))
        if self._engine is None:
            return await self._render_locally(chat, earlier, kept)

        kinds = list(earlier.kinds[:kept])
        await sliced(_extend_kinds(kinds, chat.messages))
        shape = _shape_of(chat.messages, kinds, settings)
        agreed = self._agreement_by_shape.get(shape)  # None for a new shape

        own = None
        if agreed is not False:
            with suppress(RenderError):
                own = await self._render_locally(chat, earlier, kept)
        if agreed and own is not None:
            return own._replace(kinds=kinds)

        engine_text = await self._engine.apply_template(chat.as_body())
        if own is None:
            return Rendering(engine_text, kinds=kinds)
        # Another request may have found a difference meanwhile, and one difference is final.
        if self._agreement_by_shape.get(shape) is not False:
            self._agreement_by_shape[shape] = own.text == engine_text
        return Rendering(engine_text, own.prepared, kinds)

    def is_sure_of(self, chat: Chat) -> bool:
        """Tell whether a chat's rendering is certain to be the engine's.

        The one doubt is a reply that is to be continued, before which an engine that Milepost
        cannot ask may put reasoning tags of its own.
        """
        if self._engine is not None or self.template is None:
            return True
        if chat.messages[-1]["role"] != "assistant":
            return True
        source = self.template.source
        return "reasoning" not in source and "think" not in source

    async def _render_locally(self, chat: Chat, earlier: Rendering, kept: int) -> Rendering:
        """Render a chat with the template: from an excerpt if that will do, and otherwise whole."""
        known = Prepared(earlier.prepared.tools, earlier.prepared.messages[:kept])
        splice = earlier.splice
        if splice is not None and splice.gap.end <= kept and splice.gap.suits(chat):
            excerpt, prepared = await self._render_excerpt(chat, known, splice.gap)
            if text := splice.joined(earlier.text, excerpt):
                return Rendering(text, prepared, splice=splice, kept_characters=splice.end)

        text, prepared = await self._run_template(chat, known)
        splice = None
        if gap := gap_in(chat):
            excerpt, _ = await self._render_excerpt(chat, prepared, gap)
            splice = Splice.between(gap, text, excerpt)
        return Rendering(text, prepared, splice=splice)

    async def _render_excerpt(self, chat: Chat, known: Prepared, gap: Gap) -> tuple[str, Prepared]:
        """Return an excerpt's text, or "" if the template refuses it, and the whole chat prepared.

        The `known` messages reach at least to the end of the gap.
        """
        excerpt = replace(chat, messages=gap.excerpt(chat.messages))
        known_of_excerpt = Prepared(known.tools, gap.excerpt(known.messages))
        try:
            text, prepared = await self._run_template(excerpt, known_of_excerpt)
        except RenderError:
            return "", known
        messages = [*known.messages[: gap.end], *prepared.messages[gap.start :]]
        return text, Prepared(prepared.tools, messages)

    async def _run_template(self, chat: Chat, known: Prepared) -> tuple[str, Prepared]:
        if self.template is None:
            raise RenderError("NoTemplate")
        steps = self.template.render_in_steps(chat.messages, chat.tools, chat.options, known=known)
        text, prepared = await sliced(steps)
        return text.removeprefix(self.added_bos), prepared


def _without_deferred_tools(chat: Chat) -> Steps[Chat]:
    """Return a chat as an old build reads it: no tool is deferred, and no message refers to one."""
    tools = [_not_deferred(tool) for tool in chat.tools]
    messages = list(chat.messages)
    for index, message in enumerate(messages):
        if _refers_to_tool(message):
            messages[index] = {**message, "content": joined(message["content"], "")}
        yield
    return Chat(messages, tools, chat.options, chat.media)


def _not_deferred(tool: Json) -> Json:
    function = tool.get("function")
    if not isinstance(function, dict) or "defer_loading" not in function:
        return tool
    plain_function = {name: value for name, value in function.items() if name != "defer_loading"}
    return {**tool, "function": plain_function}


def _refers_to_tool(message: Message) -> bool:
    content = message["content"]
    if isinstance(content, str):
        return False
    return any(part["type"] == "tool_reference" for part in content)


def _shape_of(messages: Sequence[Message], kinds: Sequence[int], settings: int) -> int:
    """Return a hash of a chat's shape. It never leaves this process, so Python's own will do.

    Tools count whole, through `settings`. Their schemas vary too much to classify, and a client
    sends the same ones every time.
    """
    first_role = messages[0]["role"]
    last_role = messages[-1]["role"]
    return hash((frozenset(kinds), first_role, last_role, _has_old_reasoning(messages), settings))


def _extend_kinds(kinds: list[int], messages: Sequence[Message]) -> Steps[None]:
    """Append the kind of each message that `kinds` does not cover yet."""
    for message in messages[len(kinds) :]:
        kinds.append(_kind_of(message, is_first=not kinds))
        yield


def _kind_of(message: Message, is_first: bool) -> int:
    """Return a hash of all in a message, apart from its words, on which a template may branch."""
    role = message["role"]
    content = message["content"]
    part_count = None  # for a plain string
    if not isinstance(content, str):
        part_count = min(len(content), 2)  # none, one or several
    is_empty = not content
    is_late_system = role == "system" and not is_first
    refers_to_tool = role == "tool" and _refers_to_tool(message)
    several_calls = len(message.get("tool_calls", ())) > 1
    fields = tuple(message)
    return hash((fields, role, part_count, is_empty, is_late_system, refers_to_tool, several_calls))


def _has_old_reasoning(messages: Sequence[Message]) -> bool:
    """Tell whether any message before the user's last one has reasoning.

    A template keeps or drops such reasoning by a setting that the engine's flags may have changed.
    """
    is_before_last_question = False
    for message in reversed(messages):
        if is_before_last_question:
            if "reasoning_content" in message:
                return True
        elif message["role"] == "user":
            is_before_last_question = True
    return False
