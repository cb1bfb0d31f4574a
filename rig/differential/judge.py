"""Compare a day's two records. Whatever was served directly must be served through Milepost:

- at every attempt that its client waited for, unless the engine was restarting or its pool really overflowed;
- with the same prompt, to the letter, and an answer of the same length;
- without a wait beside an engine that could have taken it.

What the engine alone refuses, Milepost may refuse or mend. Nor may Milepost log a traceback.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal

from rig.differential.day import Ask, Day, marked_ask
from rig.differential.record import Attempt, Prompt, Record
from rig.differential.waits import Timeline, prompt_sizes

Kind = Literal["failed", "other prompt", "other answer", "waited", "traceback"]

MAX_WAIT_SECONDS = 2.5  # the engine alone may take one to notice that a client has left
OVERFLOW = "Context size has been exceeded"
DATE = re.compile(r"\d{4}-\d\d-\d\d")  # Mistral's template writes today's, and a day may cross midnight
EXCERPT = 60  # characters


@dataclass(frozen=True, slots=True)
class Finding:
    """One way in which Milepost was worse than a direct connection."""

    kind: Kind
    ask: int | None
    detail: str


def judge(day: Day, direct: Record, proxied: Record, max_wait: float = MAX_WAIT_SECONDS) -> list[Finding]:
    findings = [Finding("traceback", None, text) for text in dict.fromkeys(proxied.tracebacks)]
    timeline = Timeline(day.setup, proxied, prompt_sizes(proxied, direct))
    for ask in day.asks.values():
        expected = direct.served(ask.number)
        if expected is None:
            continue
        findings += _failures(day, ask, proxied)
        prompt = own_prompt(direct, expected)
        if prompt is None:  # the template left out all of the ask's own messages
            continue
        findings += _differences(expected, prompt, proxied)
        findings += _waits(day, ask, prompt, timeline, max_wait)
    return findings


def own_prompt(record: Record, attempt: Attempt) -> Prompt | None:
    """Return the last prompt with the ask's mark that the engine got during an attempt."""
    prompts = reversed(record.prompts_during(attempt))
    return next((prompt for prompt in prompts if marked_ask(prompt.text) == attempt.ask), None)


def _failures(day: Day, ask: Ask, proxied: Record) -> Iterator[Finding]:
    for attempt in proxied.attempts_at(ask.number):
        if attempt.outcome == "unanswered":
            yield Finding("failed", ask.number, f"no answer in {attempt.span.seconds:.0f} s")
            return
        met_outage = any(outage.overlaps(attempt.span) for outage in proxied.outages)
        was_refused = attempt.status is not None and 400 <= attempt.status < 500  # which no client retries
        is_excused = (met_outage and not was_refused) or _overflowed(day, attempt, proxied)
        if attempt.outcome == "failed" and not is_excused:
            yield Finding("failed", ask.number, f"{attempt.status} {attempt.error[:300]}")
            return


def _overflowed(day: Day, attempt: Attempt, record: Record) -> bool:
    """Tell whether requests outgrew a shared pool together. Which of them meet there is chance, in either arm."""
    if OVERFLOW not in attempt.error or not day.setup.shares_pool:
        return False
    tasks = [task for task in record.activity.tasks if task.span.overlaps(attempt.span)]
    return sum(task.tokens + 1 for task in tasks) >= day.setup.pool


def _differences(expected: Attempt, prompt: Prompt, proxied: Record) -> Iterator[Finding]:
    served = proxied.served(expected.ask)
    if served is None:
        return
    wanted = DATE.sub("DATE", prompt.text)
    got = ""
    if other := own_prompt(proxied, served):
        got = DATE.sub("DATE", other.text)
    if got != wanted:
        yield Finding("other prompt", expected.ask, _first_difference(wanted, got))
    if served.words != expected.words:
        yield Finding("other answer", expected.ask, f"{served.words} words for {expected.words}")


def _first_difference(wanted: str, got: str) -> str:
    place = len(commonprefix([wanted, got]))  # noqa: RUF071 - these are not paths
    excerpt = slice(max(0, place - EXCERPT // 3), place + EXCERPT)
    return f"at character {place}, {got[excerpt]!r} for {wanted[excerpt]!r}"


def _waits(day: Day, ask: Ask, prompt: Prompt, timeline: Timeline, max_wait: float) -> Iterator[Finding]:
    wait = timeline.wait(ask)
    # Waiting for a cache that is in use, or for a restore, can spare a request its whole prefill and no more.
    repaid = prompt.tokens / day.setup.pace.prefill
    if wait.idle > max_wait:
        yield Finding("waited", ask.number, f"{wait.idle:.1f} s beside an idle engine")
    elif wait.with_room > max_wait + repaid:
        yield Finding("waited", ask.number, f"{wait.with_room:.1f} s beside a free slot, to spare {repaid:.1f} s")
