"""The cache experiments that SwiftLM and Strata published, at full size, on simulations of those engines."""

from collections.abc import Sequence
from typing import Any, Literal

from milepost.sim.workload import Message
from rig.engines import ChainCache, PlainEngine, StrataEngine, SwiftEngine, TurnCache
from rig.simulated import ANSWER_TOKENS, MARKUP, Served, Told, conversation, rigged, say

Policy = Literal["lru", "log", "spread"]
Script = Sequence[Sequence[Message]]

CHUNK = 2048
HEADER = 3  # tokens that open the reply


def side_request() -> Script:
    """A turn of 12.7K tokens, an unrelated request of 2.7K, and the next turn, of 14,657."""
    first, second = conversation(9_000, [3_681, 14_657 - 12_681 - HEADER], "agent")
    return [first, *conversation(300, [2_400], "title"), second]


def long_document() -> Script:
    """A system prompt of 30K tokens and a document: read, asked again, cut at 90,104 tokens, and asked in full."""
    system, rest = say("system", 30_000, "system"), 30_000 + MARKUP + HEADER + 1
    document = say("user", 178_823 - rest + MARKUP, "document")["content"].split()

    def asking(tokens: int, question: str) -> list[Message]:
        return [system, {"role": "user", "content": " ".join([*document[: tokens - rest], question])}]

    return [asking(178_823, "OK"), asking(178_823, "YES"), asking(90_104, "OK"), asking(178_823, "NO")]


def many_turns() -> Script:
    """80 turns to 121K tokens, then the first 55 and a new instruction, 86,182 tokens in all.

    The turns' lengths were not published. With these, a simulated Strata resumes at just the published 83,387. That
    needs turns of over 1,467 tokens, or the turn before would be the milestone after 81,920.
    """
    system, turn = 5_023, 1_475
    task = 83_387 - system - 53 * turn
    turns = conversation(system, [task, *[turn] * 79], "agent")
    history = system + task + 54 * turn + ANSWER_TOKENS
    return [*turns, [*turns[55][:-1], say("user", 86_182 - history - HEADER, "instruction")]]


def swiftlm(entries: int) -> tuple[PlainEngine, Told]:
    return SwiftEngine(TurnCache(entries, kind="hybrid")), {"prompt_cache_entries": entries}


def strata(policy: Policy, checkpoints: int) -> tuple[PlainEngine, Told]:
    engine = StrataEngine(ChainCache(checkpoints, policy=policy, chunk=CHUNK))
    return engine, {"prompt_cache_policy": policy, "prompt_cache": checkpoints}


async def play(backend: tuple[PlainEngine, Told], script: Script) -> list[Served]:
    """Unsteered, as the experiments were."""
    async with rigged(backend, steer="off", tokenizer="estimate") as rig:
        return [await rig.chat(messages) for messages in script]


async def run() -> list[dict[str, Any]]:
    document = ("retry", "branch", "return")
    experiments = [
        ("SwiftLM, 4 entries", swiftlm(4), side_request(), {"next turn": 12_681}),
        ("SwiftLM, 1 entry", swiftlm(1), side_request(), {"next turn": 0}),
        (
            "Strata, lru, 6",
            strata("lru", 6),
            long_document(),
            dict(zip(document, (165_035, 16_384, 81_920), strict=True)),
        ),
        (
            "Strata, log, 6",
            strata("log", 6),
            long_document(),
            dict(zip(document, (165_035, 66_731, 83_115), strict=True)),
        ),
        ("Strata, lru, 14", strata("lru", 14), many_turns(), {"branch": 5_023}),
        ("Strata, spread, 14", strata("spread", 14), many_turns(), {"branch": 83_387}),
    ]
    rows: list[dict[str, Any]] = []
    for engine, backend, script, published in experiments:
        last = (await play(backend, script))[-len(published) :]
        rows += [
            {"engine": engine, "request": request, "published": figure, "served": served}
            for (request, figure), served in zip(published.items(), last, strict=True)
        ]
    return rows
