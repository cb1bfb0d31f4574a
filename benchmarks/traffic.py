"""Seeded request bodies for `overhead`. Each tells the instant backend its true length in tokens."""

import json
import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from tokenizers import Tokenizer

from benchmarks.instant import MODEL
from milepost_tokenizers.template import ChatTemplate
from rig.make_models import TOOL_TEMPLATE
from rig.tools import smollm2_file

MESSAGE_TOKENS = 500
_TEXT = (
    "the of and to in is that for it with as on be this not are from or an file line test error value return def "
    "class self import request result cache server token message function number string list index None True = == ( ) "
    '"name" \n'
)
_WORDS = _TEXT.split(" ")
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TEMPLATE = ChatTemplate(TOOL_TEMPLATE)
_GENERATION = "<|im_start|>assistant\n"
_QUESTION = {"role": "user", "content": "Go on."}


@cache
def _encoder() -> Any:
    return Tokenizer.from_file(str(smollm2_file("tokenizer.json"))).compile()


def _count(text: str) -> int:
    return len(_encoder().encode(text, add_special_tokens=False).ids)


class Conversation:
    """The template starts each message with a special token, so their lengths add up."""

    def __init__(self, seed: str, tools: int = 0) -> None:
        self._rng = random.Random(seed)
        self._messages: list[bytes] = []
        functions = [{"name": f"tool{n}", "description": self.text(100), "parameters": _SCHEMA} for n in range(tools)]
        listed = [{"type": "function", "function": function} for function in functions]
        self._tools = b',"tools":' + json.dumps(listed).encode() if tools else b""
        self.tokens = _count(_TEMPLATE.render([_QUESTION], listed).replace(_TEMPLATE.render([_QUESTION]), _GENERATION))

    def text(self, words: int) -> str:
        return " ".join(self._rng.choices(_WORDS, k=words))

    def add(self, role: str, words: int, **fields: Any) -> "Conversation":
        message = {"role": role, "content": self.text(words), **fields}
        self._messages.append(json.dumps(message).encode())
        self.tokens += _count(_TEMPLATE.render([message, _QUESTION]).removesuffix(_TEMPLATE.render([_QUESTION])))
        return self

    def work(self, messages: int) -> "Conversation":
        """Tool calls and their results, of MESSAGE_TOKENS a message on average."""
        for _ in range(messages // 2):
            call_id = f"call_{len(self._messages)}"
            function = {"name": "tool0", "arguments": json.dumps({"path": self.text(4)})}
            self.add("assistant", 100, tool_calls=[{"id": call_id, "type": "function", "function": function}])
            self.add("tool", 800, tool_call_id=call_id)
        return self

    def body(self, events: int = 0, pause: float = 0) -> bytes:
        head = b'{"model":"%s","messages":[' % MODEL.encode()
        stream = b"true" if events else b"false"
        tail = b']%s,"stream":%s,"user":"%d %d %.3f"}' % (self._tools, stream, self.tokens, events, pause)
        return head + b",".join(self._messages) + tail


def agent(seed: str, messages: int) -> Conversation:
    return Conversation(seed, tools=12).add("system", 400).add("user", 100).work(messages - 2)


def agent_turns(agents: Sequence[Conversation], turns: int) -> Iterator[bytes]:
    """The agents take turns, and each turn adds a call and its result."""
    return (each.work(2).body() for _ in range(turns) for each in agents)


def short_chat(seed: str, events: int = 0, pause: float = 0) -> bytes:
    return Conversation(seed).add("system", 20).add("user", 30).body(events, pause)


def distinct_chats(count: int) -> Iterator[bytes]:
    """Made by numbering one chat, which is far quicker. A digit is always one token."""
    conversation = Conversation("distinct").add("user", 200)
    conversation.tokens += 7
    body = conversation.body()
    return (body.replace(b'"content": "', b'"content": "%07d' % number, 1) for number in range(count))
