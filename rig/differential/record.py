"""What one arm saw of a day. Times are seconds on the machine's monotonic clock, which all its processes share."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Outcome = Literal["served", "failed", "hung up", "unanswered"]


class Span(NamedTuple):
    """A stretch of time."""

    began: float
    ended: float

    @property
    def seconds(self) -> float:
        return self.ended - self.began

    def holds(self, moment: float) -> bool:
        return self.began <= moment <= self.ended

    def overlaps(self, other: "Span") -> bool:
        return self.began <= other.ended and other.began <= self.ended


@dataclass(frozen=True, slots=True)
class Attempt:
    """One sending of an ask, as its client saw it."""

    ask: int
    span: Span
    outcome: Outcome
    status: int | None = None
    error: str = ""
    words: int = 0  # of the model's, in the answer
    starved: float = 0  # seconds for which Milepost was ready to run meanwhile, and had no core


@dataclass(frozen=True, slots=True)
class Prompt:
    """The text that the engine made of a request with its template, by its own account."""

    arrived: float
    text: str
    tokens: int


@dataclass(frozen=True, slots=True)
class Task:
    """One use of one of the engine's slots."""

    span: Span
    prompt_tokens: int | None  # unknown if it never reached a batch, as with a further choice of one request
    final_tokens: int = 0

    @property
    def tokens(self) -> int:
        """Return the most room that it took, or would have taken if it had not been cut short in its prefill."""
        return max(self.prompt_tokens or 0, self.final_tokens)


@dataclass(frozen=True, slots=True)
class Activity:
    """What the engine did."""

    tasks: tuple[Task, ...] = ()
    batches: tuple[Span, ...] = ()


@dataclass(frozen=True, slots=True)
class Record:
    """One arm's day."""

    attempts: tuple[Attempt, ...]
    prompts: tuple[Prompt, ...] = ()
    activity: Activity = Activity()
    outages: tuple[Span, ...] = ()  # from each stop that the day called for, until the engine was ready again
    tracebacks: tuple[str, ...] = ()  # in Milepost's log

    def attempts_at(self, ask: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.ask == ask]

    def served(self, ask: int) -> Attempt | None:
        return next((attempt for attempt in self.attempts_at(ask) if attempt.outcome == "served"), None)

    def prompts_during(self, attempt: Attempt) -> list[Prompt]:
        return [prompt for prompt in self.prompts if attempt.span.holds(prompt.arrived)]
