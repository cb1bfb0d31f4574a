"""The demo's workload: coding agents that share a system prompt.

Now and then an agent retries, edits an earlier turn, has its history summarised, or sends a side
request.
"""

import asyncio
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle

import aiohttp

from milepost.sim.model import REPLY

Message = dict[str, str]
Chat = list[Message]

# After each turn an agent draws a number from 0 to 1, and does the first thing that it is below.
SIDE_REQUEST_BELOW = 0.15
RETRY_BELOW = 0.20
EDIT_BELOW = 0.26
SUMMARY_BELOW = 0.32
MIN_TURNS_TO_REWRITE = 6  # before an edit or a summary
SIDE_SYSTEM_TOKENS = 60
SUMMARY_REQUEST_TOKENS = 40

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_WORDS = [first + second for first in _SYLLABLES for second in _SYLLABLES]


def words(tokens: int, rng: random.Random) -> str:
    """Return text of exactly `tokens` simulated tokens."""
    return " ".join(rng.choices(_WORDS, k=tokens))


@dataclass(frozen=True, slots=True)
class Workload:
    """The size and the seed of a demo's traffic."""

    agents: int = 8
    turns: int = 16
    turn_tokens: int = 250  # on average
    system_tokens: int = 1500
    parallel: int = 2  # requests in flight
    seed: int = 1

    def scripts(self) -> list[list[Chat]]:
        """Return each agent's prompts, in order.

        They can be written in advance because the reply never varies.
        """
        system = _message("system", self.system_tokens, random.Random(self.seed))
        return [
            list(self._script(system, random.Random(f"{self.seed}/{agent}")))
            for agent in range(self.agents)
        ]

    async def play(
        self, urls: Sequence[str], model: str, on_reply: Callable[[], None] = lambda: None
    ) -> None:
        """Send every prompt, to each of `urls` in turn. An agent has one request out at a time."""
        idle_scripts = [iter(script) for script in self.scripts()]
        targets = cycle(urls)
        rng = random.Random(self.seed)

        async def work(http: aiohttp.ClientSession) -> None:
            while idle_scripts:
                script = idle_scripts.pop(rng.randrange(len(idle_scripts)))
                messages = next(script, None)
                if not messages:  # this agent has finished
                    continue
                url = f"{next(targets)}/v1/chat/completions"
                async with http.post(url, json={"model": model, "messages": messages}) as response:
                    await response.read()
                on_reply()
                idle_scripts.append(script)

        async with (
            aiohttp.ClientSession(raise_for_status=True) as http,
            asyncio.TaskGroup() as workers,
        ):
            for _ in range(self.parallel):
                workers.create_task(work(http))

    def _script(self, system: Message, rng: random.Random) -> Iterator[Chat]:
        """Yield one agent's prompts."""
        history = [system]
        for _ in range(self.turns):
            tokens = rng.randint(self.turn_tokens // 2, self.turn_tokens * 3 // 2)
            prompt = [*history, _message("user", tokens, rng)]
            yield prompt
            history = [*prompt, {"role": "assistant", "content": REPLY}]

            n_turns = len(history) // 2
            may_rewrite = n_turns >= MIN_TURNS_TO_REWRITE
            draw = rng.random()
            if draw < SIDE_REQUEST_BELOW:  # such as for a title
                side_system = _message("system", SIDE_SYSTEM_TOKENS, rng)
                yield [side_system, _message("user", self.turn_tokens, rng)]
            elif draw < RETRY_BELOW:
                yield prompt
            elif draw < EDIT_BELOW and may_rewrite:
                history = _first_turns(history, rng.randint(n_turns // 2, n_turns - 2))
            elif draw < SUMMARY_BELOW and may_rewrite:
                summarised = _first_turns(history, n_turns * 2 // 3)
                yield [*summarised, _message("user", SUMMARY_REQUEST_TOKENS, rng)]


def _first_turns(history: Chat, n_turns: int) -> Chat:
    """Return the system prompt and the first turns, each of which is two messages."""
    return history[: 1 + 2 * n_turns]


def _message(role: str, tokens: int, rng: random.Random) -> Message:
    return {"role": role, "content": words(tokens, rng)}
