"""Draw the asks of one client: what it says, in what shape, and how long it is willing to wait."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from rig.differential.bodies import ROUTES, WORD, Message, Request, Role, write
from rig.differential.day import Ask, Json, Setup, mark

# Each is one token. None is the engine's own word, which is counted in answers.
WORDS = ("river", "stone", "light", "paper", "green", "house", "water", "music", "table", "north", "glass", "field")
ODD_TEXTS = ("naïve 東京 🙂", "\x1b[0m", '"quoted" \\ back\\slash', "<|im_end|>", "  \n\n\t", "{{ braces }}")
PATH_WEIGHTS = (8, 4, 4, 1, 1)  # in the order of ROUTES
GENEROUS_LIMIT = 32_000  # as coding agents send, whatever the context

# The roles of a request that stands alone. Each template refuses some of them, and accepts others that look alike.
ODD_SHAPES: tuple[tuple[Role, ...], ...] = (
    ("user", "system", "user"),
    ("user", "system"),
    ("system", "system", "user"),
    ("system", "developer", "user"),
    ("developer", "user"),
    ("system", "user", "system"),
    ("system", "user", "system", "user"),
    ("user", "assistant", "system", "user"),
    ("user", "assistant", "user", "system"),
    ("system", "user", "assistant", "developer", "user"),
    ("user", "call", "result", "system"),
    ("user", "user"),
    ("assistant", "user"),
    ("user", "assistant"),
    ("user", "result"),
    ("system",),
)

# Fields that replace a request's own. The engine refuses some, and ignores or honours the others.
ODD_FIELDS: tuple[Json, ...] = (
    {"temperature": "hot"},
    {"temperature": None, "tools": None, "user": None},
    {"model": "gpt-4o"},
    {"model": ""},
    {"model": None},
    {"model": 7},
    {"stream": None},
    {"stream": "yes"},
    {"stream_options": {"include_usage": True}},
    {"stream_options": None},
    {"max_tokens": -1},
    {"max_tokens": 0},
    {"max_tokens": None},
    {"max_tokens": "many"},
    {"max_tokens": 5.0},
    {"n": 0},
    {"n": None},
    {"id_slot": -1},
    {"cache_prompt": False},
    {"return_progress": True},
    {"tools": []},
    {"tools": "all"},
    {"tool_choice": "none"},
    {"messages": "hello", "input": 7, "prompt": None},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"previous_response_id": None},
    {"metadata": {"user_id": ["not", "text"]}},
    {"never_heard_of": {"deep": [1, {"er": None}]}},
)


def filler(random: Random, tokens: int) -> str:
    return " ".join(random.choices(WORDS, k=tokens))


class Talker:
    """One client, which keeps to one route. Each method draws its next ask."""

    def __init__(self, random: Random, setup: Setup, numbers: Iterator[int], system: str | None = None) -> None:
        self._random = random
        self._setup = setup
        self._numbers = numbers
        self._path = random.choices(list(ROUTES), PATH_WEIGHTS)[0]
        self._tools = random.random() < 0.3
        self._in_parts = random.random() < 0.3
        self._opening: list[Message] = []
        if system is not None:
            self._opening.append(Message("system", system, self._in_parts))
        self._turns: list[list[Message]] = []

    def turn(self, tokens: int, reply_tokens: int) -> Ask:
        """Go on with the conversation, as agents and chat pages do: mostly by adding to it."""
        number = next(self._numbers)
        self._maybe_rewrite_history()
        roles: list[Role] = ["user"]
        if self._tools and self._turns and self._random.random() < 0.6:
            self._turns[-1].pop()  # the last reply was the call
            roles = ["call", "result"]
        added = [self._message(role, number, tokens) for role in roles]
        if self._random.random() < 0.15:
            reminder = self._message(self._random.choice(("system", "system", "developer")), number, 10)
            added.insert(self._random.choice((0, len(added))), reminder)
        history = [message for turn in self._turns for message in turn]
        ask = self._ask(number, [*self._opening, *history, *added], reply_tokens)
        reply = self._random.choices((WORD * reply_tokens, ""), (9, 1))[0]
        self._turns.append([*added, Message("assistant", reply, self._in_parts)])
        return ask

    def odd_shape(self) -> Ask:
        number = next(self._numbers)
        messages = [self._message(role, number, 5) for role in self._random.choice(ODD_SHAPES)]
        if len(messages) > 2 and self._random.random() < 0.2:
            emptied = self._random.randrange(len(messages) - 1)
            messages[emptied] = replace(messages[emptied], text="")
        return self._ask(number, messages, reply_tokens=2)

    def odd_fields(self) -> Ask:
        number = next(self._numbers)
        request = Request([self._message("user", number, 5)], self._tools, self._random.random() < 0.5, 8, stop_after=4)
        return Ask(number, self._path, write(self._path, request) | self._random.choice(ODD_FIELDS), reply_tokens=8)

    def alone(self, tokens: int, reply_tokens: int) -> Ask:
        """Ask something with no history, such as a title or "hello"."""
        number = next(self._numbers)
        ask = self._ask(number, [self._message("user", number, tokens)], reply_tokens)
        can_fork = ROUTES[self._path].takes_n and self._setup.slots > 1
        if can_fork and self._random.random() < 0.25:
            return replace(ask, body=ask.body | {"n": 2}, choices=2)
        return ask

    def _maybe_rewrite_history(self) -> None:
        chance = self._random.random()
        if self._turns and chance < 0.1:
            self._turns.pop()  # the user edits the last message
        elif len(self._turns) > 1 and chance < 0.2:
            self._turns.pop(0)  # the client trims the history

    def _message(self, role: Role, number: int, tokens: int) -> Message:
        call_id = f"call{number:05}"  # Mistral's template wants nine letters or digits
        if role == "call":
            return Message(role, "notes.txt", call_id=call_id)
        text = f"{filler(self._random, tokens)}\n{mark(number)}"
        if self._random.random() < 0.1:
            text += self._random.choice(ODD_TEXTS)
        return Message(role, text, self._in_parts, call_id)

    def _ask(self, number: int, messages: list[Message], reply_tokens: int) -> Ask:
        max_tokens = self._random.choice((reply_tokens, reply_tokens, GENEROUS_LIMIT, None))
        stop_after = None
        if max_tokens != reply_tokens:
            stop_after = reply_tokens
        request = Request(messages, self._tools, self._random.random() < 0.6, max_tokens, stop_after)
        return Ask(number, self._path, write(self._path, request), reply_tokens)
