"""Chooses between our own rendering of a template, which is fast, and the engine's, which is right by definition."""

import json
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from milepost.dialects import Chat
from milepost.identify.memory import Memory
from milepost_tokenizers.engine import Post, apply_template
from milepost_tokenizers.template import ChatTemplate, RenderError
from milepost_tokenizers.tokenizer import Run

_SHAPES_BYTES = 1 << 20


class Rendering(NamedTuple):
    text: str
    unchecked: Hashable | None = None  # the request's shape, if the engine could have been asked and was not


class Renderer:
    def __init__(self, template: ChatTemplate | None, post: Post | None) -> None:
        self.template = template
        self.added_bos = ""  # the tokenizer adds this itself, so a template's own is dropped
        self._post = post
        self._agrees: Memory[bool] = Memory(_SHAPES_BYTES)

    async def render(self, chat: Chat, run: Run) -> Rendering:
        if self._post is None:
            return Rendering(await run(self._render, chat))
        shape, local = await run(self._try, chat)
        if local is not None and self._agrees.get(shape):
            return Rendering(local, shape)
        text = await apply_template(self._post, run, chat.messages, chat.tools, chat.options)
        if local is not None and self._agrees.get(shape) is not False:
            self._agrees.put(shape, local == text)
        return Rendering(text)

    def distrust(self, shape: Hashable) -> bool:
        """Leave requests of this shape to the engine. True the first time."""
        trusted = self._agrees.get(shape) is not False
        self._agrees.put(shape, False)
        return trusted

    def _render(self, chat: Chat) -> str:
        if self.template is None:
            raise RenderError("NoTemplate")
        return self.template.render(chat.messages, chat.tools, chat.options).removeprefix(self.added_bos)

    def _try(self, chat: Chat) -> tuple[Hashable, str | None]:
        shape = _shape(chat)
        if self._agrees.get(shape) is not False:
            with suppress(RenderError):
                return shape, self._render(chat)
        return shape, None


def _shape(chat: Chat) -> int:
    """Requests of one shape take the same branches in a template, and in the engine's code around it."""
    kinds = {
        (
            *message,  # its field names
            message["role"],
            isinstance(message["content"], str) or min(len(message["content"]), 2) + 1,
            not message["content"],
            len(message.get("tool_calls", ())) > 1,
        )
        for message in chat.messages
    }
    ends = (chat.messages[0]["role"], chat.messages[-1]["role"])
    late_system = any(message["role"] == "system" for message in chat.messages[1:])
    # Schemas vary too much to classify, and a client sends the same ones every time.
    return hash((frozenset(kinds), ends, late_system, json.dumps([chat.options, chat.tools])))
