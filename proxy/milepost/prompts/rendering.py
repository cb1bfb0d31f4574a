"""Chooses between our own rendering of a template, which is fast, and the engine's, which is right by definition."""

from contextlib import suppress
from typing import NamedTuple

from milepost.dialects import Chat
from milepost.dialects.request import Message
from milepost.prompts.memory import Memory
from milepost.prompts.message_hashes import fingerprint
from milepost_tokenizers.build import Build
from milepost_tokenizers.engine import Post, apply_template
from milepost_tokenizers.normalise import joined
from milepost_tokenizers.steps import Steps, sliced
from milepost_tokenizers.template import ChatTemplate, Prepared, RenderError

_SHAPES_BYTES = 1 << 20
_MESSAGES_PER_STEP = 512


class Rendering(NamedTuple):
    text: str
    prepared: Prepared


class Renderer:
    def __init__(self, template: ChatTemplate | None, post: Post | None, build: Build) -> None:
        self.template, self._build = template, build
        self.added_bos = ""  # the tokenizer adds this itself, so a template's own is dropped
        self._post = post
        self._agrees: Memory[bool] = Memory(_SHAPES_BYTES)

    async def render(self, chat: Chat, known: Prepared) -> Rendering:
        if self._build.old:
            chat = await sliced(_without_deferred_tools(chat))
        if self._post is None:
            return await sliced(self._render(chat, known))
        shape, local = await sliced(_shape(chat)), None
        if self._agrees.get(shape) is not False:
            with suppress(RenderError):
                local = await sliced(self._render(chat, known))
        if local and self._agrees.get(shape):
            return local
        text = await apply_template(self._post, chat.messages_to_send(), chat.tools, chat.options)
        if local and self._agrees.get(shape) is not False:
            self._agrees.put(shape, local.text == text)
        return Rendering(text, local.prepared if local else Prepared())

    def is_sure_of(self, chat: Chat) -> bool:
        """Before a reply that is to be continued, llama.cpp writes reasoning tags that it infers by its own rules."""
        if self._post or chat.messages[-1]["role"] != "assistant":
            return True
        return self.template is None or not any(word in self.template.source for word in ("reasoning", "think"))

    def _render(self, chat: Chat, known: Prepared) -> Steps[Rendering]:
        if self.template is None:
            raise RenderError("NoTemplate")
        text, prepared = yield from self.template.render_in_steps(chat.messages, chat.tools, chat.options, known)
        return Rendering(text.removeprefix(self.added_bos), prepared)


def _without_deferred_tools(chat: Chat) -> Steps[Chat]:
    """Returns the chat as an old build reads it: with every tool described alike, and no references to them."""
    tools, messages = list(chat.tools), list(chat.messages)
    for index, tool in enumerate(tools):
        function = tool.get("function")
        if isinstance(function, dict) and "defer_loading" in function:
            tools[index] = {**tool, "function": {name: function[name] for name in function if name != "defer_loading"}}
    for index, message in enumerate(messages):
        if _has_reference(message):
            messages[index] = {**message, "content": joined(message["content"], "")}
        if not index % _MESSAGES_PER_STEP:
            yield
    return Chat(messages, tools, chat.options, chat.media)


def _has_reference(message: Message) -> bool:
    content = message["content"]
    return not isinstance(content, str) and any(part["type"] == "tool_reference" for part in content)


def _reasons_before_last_question(chat: Chat) -> bool:
    """A template keeps or drops such reasoning by a setting that the engine's flags may have changed."""
    asked = False
    for message in reversed(chat.messages):
        if asked and "reasoning_content" in message:
            return True
        asked = asked or message["role"] == "user"
    return False


def _shape(chat: Chat) -> Steps[int]:
    """Requests of one shape take the same branches in a template, and in the engine's code around it.

    A shape never leaves this process, so Python's own hash will do.
    """
    kinds: set[tuple[object, ...]] = set()
    late_system = False
    for start in range(0, len(chat.messages), _MESSAGES_PER_STEP):
        kinds |= {
            (
                *message,  # its field names
                message["role"],
                isinstance(message["content"], str) or min(len(message["content"]), 2) + 1,
                not message["content"],
                message["role"] == "tool" and _has_reference(message),
                len(message.get("tool_calls", ())) > 1,
            )
            for message in chat.messages[start : start + _MESSAGES_PER_STEP]
        }
        later = chat.messages[start + 1 : start + 1 + _MESSAGES_PER_STEP]
        late_system |= "system" in [message["role"] for message in later]
        yield
    ends = (chat.messages[0]["role"], chat.messages[-1]["role"], _reasons_before_last_question(chat))
    # Schemas vary too much to classify, and a client sends the same ones every time.
    return hash((frozenset(kinds), ends, late_system, fingerprint([chat.options, chat.tools])))
