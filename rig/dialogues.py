"""Conversations of a given length for the test models, and the retention experiments that are played with them."""

import random
from collections.abc import Sequence

from rig.agents import FRAME_TOKENS, Message, say
from rig.one_server import Rig, Served


def dialogue(system_tokens: int, total: int, turns: int, seed: int = 1) -> list[Message]:
    """About `total` tokens, ending with the user's message."""
    rng = random.Random(seed)
    each = (total - system_tokens) // (2 * turns - 1) - FRAME_TOKENS
    messages = [say("user" if number % 2 == 0 else "assistant", each, rng) for number in range(2 * turns - 1)]
    return [say("system", system_tokens, rng), *messages]


def extended(messages: Sequence[Message], tokens: int, seed: int = 2) -> list[Message]:
    rng = random.Random(seed)
    return [*messages, say("assistant", 20, rng), say("user", tokens - 30, rng)]


async def aside(rig: Rig, seed: int) -> None:
    await rig.send(dialogue(60, 700, 1, seed=seed))


async def side_request(
    rig: Rig, scale: float = 1, restart: bool = False, direct: bool = False
) -> tuple[Served, Served]:
    """The first turn and the last."""
    conversation = dialogue(int(1000 * scale), int(12_700 * scale), 6)
    first = await rig.send(conversation, direct=direct)
    await rig.send(dialogue(60, int(2700 * scale), 1, seed=3), direct=direct)
    if restart:
        await rig.restart_both()
    return first, await rig.send(extended(conversation, int(2000 * scale)), direct=direct)


async def branch(rig: Rig, scale: float = 1) -> tuple[Served, Served]:
    """The branch and the return."""
    conversation = dialogue(int(1000 * scale), int(11_200 * scale), int(52 * scale))
    await rig.send(conversation)
    middle = 1 + 2 * round(len(conversation) * (5600 - 1000) / (11_200 - 1000) / 2)
    await aside(rig, seed=5)
    branched = await rig.send([*conversation[:middle], say("user", 40, random.Random(4))])
    await aside(rig, seed=6)
    return branched, await rig.send(conversation)


async def compaction(rig: Rig, scale: float = 1) -> tuple[Served, int]:
    """The compacted request, and the tokens in a turn."""
    turns = int(80 * scale)
    conversation = dialogue(int(400 * scale), int(7700 * scale), turns)
    served = [await rig.send(conversation[: 2 * turn]) for turn in range(1, turns + 1)]
    await aside(rig, seed=5)
    compacted = [*conversation[: 1 + 2 * int(55 * scale)], say("user", 40, random.Random(4))]
    return await rig.send(compacted), served[-1].prompt - served[-2].prompt
