"""The demo's coding agents share a system prompt, and now and then retry, edit, compact or send a side request."""

import asyncio
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import aiohttp

from milepost.sim.model import REPLY

Message = dict[str, str]
Chat = list[Message]

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]


def words(tokens: int, rng: random.Random) -> str:
    """Return text of exactly `tokens` simulated tokens."""
    return " ".join(rng.choices(_WORDS, k=tokens))


@dataclass(frozen=True, slots=True)
class Workload:
    agents: int = 8
    turns: int = 16
    turn_tokens: int = 250
    system_tokens: int = 1500
    parallel: int = 2
    seed: int = 1

    def scripts(self) -> list[list[Chat]]:
        """Return each agent's prompts, in order. They can be written in advance because the reply never varies."""
        system = _say("system", self.system_tokens, random.Random(self.seed))
        return [list(self._agent(system, random.Random(f"{self.seed}/{n}"))) for n in range(self.agents)]

    async def play(self, urls: Sequence[str], model: str, on_reply: Callable[[], None] = lambda: None) -> None:
        """Send every prompt, to each of `urls` in turn. An agent has one request out at a time."""
        idle, targets, rng = [iter(script) for script in self.scripts()], cycle(urls), random.Random(self.seed)

        async def work(http: aiohttp.ClientSession) -> None:
            while idle:
                script = idle.pop(rng.randrange(len(idle)))
                if messages := next(script, None):
                    body = {"model": model, "messages": messages}
                    async with http.post(f"{next(targets)}/v1/chat/completions", json=body) as response:
                        await response.read()
                    on_reply()
                    idle.append(script)

        async with aiohttp.ClientSession(raise_for_status=True) as http, asyncio.TaskGroup() as workers:
            for _ in range(self.parallel):
                workers.create_task(work(http))

    def _agent(self, system: Message, rng: random.Random) -> Iterator[Chat]:
        history = [system]
        for _ in range(self.turns):
            prompt = [*history, _say("user", rng.randint(self.turn_tokens // 2, self.turn_tokens * 3 // 2), rng)]
            yield prompt
            history = [*prompt, {"role": "assistant", "content": REPLY}]
            done, luck = len(history) // 2, rng.random()
            if luck < 0.15:  # a side request, such as a title
                yield [_say("system", 60, rng), _say("user", self.turn_tokens, rng)]
            elif luck < 0.20:  # a retry
                yield prompt
            elif luck < 0.26 and done > 5:  # an edit of an earlier turn
                history = history[: 1 + 2 * rng.randint(done // 2, done - 2)]
            elif luck < 0.32 and done > 5:  # a summary of the first two thirds
                yield [*history[: 1 + 2 * (done * 2 // 3)], _say("user", 40, rng)]


def _say(role: str, tokens: int, rng: random.Random) -> Message:
    return {"role": role, "content": words(tokens, rng)}
