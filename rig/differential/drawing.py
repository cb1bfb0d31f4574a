"""Draw a day from a seed.

Sizes follow the engine's pace and context, so that any day takes some seconds, and still fills slots and pools.
"""

from dataclasses import replace
from itertools import count
from random import Random
from typing import get_args

from rig.differential.day import KEY, Ask, ClockJump, Day, Incident, Mode, Reload, Restart, Setup
from rig.differential.talk import Talker, filler
from rig.make_models import ARCHITECTURES
from rig.paced import Pace

TEMPLATES = (None, "Qwen3.5-4B", "Mistral-Small-3.2-24B-Instruct-2506", "google-gemma-2-2b-it")
ENGINE_FLAGS = (
    ("--cache-ram", "0"),
    ("--cache-reuse", "256"),
    ("--no-cache-idle-slots",),
    ("--ctx-checkpoints", "0"),
    ("--no-slots",),
    ("--kv-unified",),
    ("--sleep-idle-seconds", "1"),
    ("--api-key", KEY),
)
STEP_MS = 50
SLOW_PREFILL = 200  # tokens a second; any work of Milepost's own then shows
LONG_REPLY = 140  # tokens, which is 7 s
BUSY_SECONDS = 7  # in which side requests start and incidents happen
LULL_SECONDS = 18  # long enough for a wrong suspicion of the engine to ripen
CLOCK_JUMPS = (-86_400, -3600, -60, 60, 3600, 86_400)


def draw_day(seed: int) -> Day:
    random = Random(seed)
    setup = _draw_setup(random, seed)
    clients = _Clients(random, setup)
    if random.random() < 0.08:
        return Day(seed, setup, (clients.impatient_user(),))
    agents = random.randint(1, 4)
    conversations = [clients.agent(among=agents) for _ in range(agents)]
    conversations += [clients.side_request() for _ in range(random.randint(2, 5))]
    conversations.append(clients.odd_client())
    incidents = sorted((_draw_incident(random) for _ in range(random.randint(0, 4))), key=lambda incident: incident.at)
    return Day(seed, setup, tuple(conversations), tuple(incidents))


def _draw_setup(random: Random, seed: int) -> Setup:
    modes = get_args(Mode)
    context = random.choice((4096, 8192))
    prefill = random.choices((context // 2, context, SLOW_PREFILL), (3, 3, 1))[0]
    return Setup(
        mode=modes[seed % len(modes)],
        model=random.choice(list(ARCHITECTURES)),
        template=random.choice(TEMPLATES),
        parallel=random.choice((None, None, None, 1, 2, 4)),
        context=context,
        pace=Pace(prefill, STEP_MS),
        engine_flags=tuple(word for flag in ENGINE_FLAGS if random.random() < 0.12 for word in flag),
    )


def _draw_incident(random: Random) -> Incident:
    at = round(random.uniform(0.3, BUSY_SECONDS), 2)
    incidents: tuple[Incident, ...] = (
        Reload(at, edited=random.random() < 0.7),
        ClockJump(at, random.choice(CLOCK_JUMPS)),
        Restart(at, crash=random.random() < 0.6),
    )
    return random.choices(incidents, (3, 3, 2))[0]


class _Clients:
    """The kinds of client in a day. Each method draws one's conversation."""

    def __init__(self, random: Random, setup: Setup) -> None:
        self._random = random
        self._setup = setup
        self._numbers = count(1)
        self._max_tokens = min(setup.context, int(3 * setup.pace.prefill))  # of a prompt that is meant to be served
        self._system = filler(random, self._share(0.02, 0.15))

    def agent(self, among: int) -> tuple[Ask, ...]:
        """Draw a conversation that starts long and grows. Those of a day often share their system prompt."""
        random = self._random
        talker = self._talker(random.choice((self._system, self._system, filler(random, 20), None)))
        largest = random.choice((0.7, 0.8 / among))
        sizes = [self._share(largest / 2, largest)]
        sizes += [self._share(0.002, 0.05) for _ in range(random.randint(1, 3))]
        replies = [random.randint(1, 15) for _ in sizes]
        if random.random() < 1.5 / among:
            replies[random.randrange(2)] = LONG_REPLY
        asks = [talker.turn(tokens, reply) for tokens, reply in zip(sizes, replies, strict=True)]
        return tuple(self._timed(ask, max_pause=0.8) for ask in asks)

    def side_request(self) -> tuple[Ask, ...]:
        """Draw a lone request: mostly a short one, and now and then a document, or one that is too long."""
        sizes = (1, 30, self._share(0.2, 0.5), self._setup.context + 50)
        tokens = self._random.choices(sizes, (4, 3, 1, 1))[0]
        return (self._timed(self._talker().alone(tokens, self._random.randint(1, 8)), BUSY_SECONDS),)

    def odd_client(self) -> tuple[Ask, ...]:
        """Draw a row of odd requests on one route, so that what is learnt from one could harm the next."""
        talker = self._talker()
        draws = self._random.choices((talker.odd_shape, talker.odd_fields), (2, 1), k=10)
        return tuple(draw() for draw in draws)

    def impatient_user(self) -> tuple[Ask, ...]:
        """Draw a user who is alone, cancels some requests in a row, and comes back after a while."""
        talker = self._talker(self._system)
        asks = [talker.turn(10, 5)]
        for _ in range(self._random.randint(2, 3)):
            ask = talker.turn(self._share(0.01, 0.2), LONG_REPLY)
            unstreamed = ask.body | {"stream": False}
            body = self._random.choice((unstreamed, unstreamed, ask.body))
            asks.append(replace(ask, body=body, cancelled_after=self._seconds(1.5, 2.5)))
        return (*asks, replace(talker.alone(1, 3), pause=LULL_SECONDS), talker.turn(10, 5))

    def _timed(self, ask: Ask, max_pause: float) -> Ask:
        ask = replace(ask, pause=self._seconds(0, max_pause))
        chance = self._random.random()
        if chance < 0.12:
            return replace(ask, cancelled_after=self._seconds(0.01, 2))
        if chance < 0.24:
            return replace(ask, timeouts=(self._seconds(0.1, 1.5),) * self._random.randint(1, 2))
        return ask

    def _talker(self, system: str | None = None) -> Talker:
        return Talker(self._random, self._setup, self._numbers, system)

    def _share(self, least: float, most: float) -> int:
        return max(1, int(self._max_tokens * self._random.uniform(least, most)))

    def _seconds(self, least: float, most: float) -> float:
        return round(self._random.uniform(least, most), 2)
