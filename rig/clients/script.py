"""What the user asks and the model answers in each session, in terms that fit every client."""

import shlex
import sys
from dataclasses import dataclass

from rig.clients.projects import BUG, FIX, RAILWAY, SHOP, Project


@dataclass(frozen=True, slots=True)
class Shell:
    """The model runs a command."""

    command: str


@dataclass(frozen=True, slots=True)
class Read:
    """The model reads a file of the project."""

    path: str


@dataclass(frozen=True, slots=True)
class Edit:
    """The model replaces the line `old` of a file."""

    path: str
    old: str
    new: str


@dataclass(frozen=True, slots=True)
class Delegate:
    """The model gives a sub-agent a task, and waits for its answer."""

    turn: "Turn"


Action = Shell | Read | Edit | Delegate


@dataclass(frozen=True, slots=True)
class Step:
    """One reply with a tool call. The tool's result must contain `expected`, which shows that it really ran."""

    reasoning: str
    action: Action
    expected: str


@dataclass(frozen=True, slots=True)
class Turn:
    """A user's message, the tool loop that it starts, and the answer that ends the loop."""

    prompt: str
    steps: tuple[Step, ...]
    answer: str


@dataclass(frozen=True, slots=True)
class Session:
    """The turns of one conversation about one project."""

    project: Project
    turns: tuple[Turn, ...]


def full_sessions() -> list[Session]:
    """Returns two sessions that each fix a bug with a sub-agent's help, and then answer a follow-up question.

    They delegate at different steps, since real sessions do not move in step.
    """
    shop = (_list(), _test(SHOP, "FAILED"), _read(SHOP, 0), _delegate(SHOP), _fix(SHOP), _test(SHOP, "\nOK"))
    railway = (_delegate(RAILWAY), _read(RAILWAY, 0), _read_tests(RAILWAY), _fix(RAILWAY), _test(RAILWAY, "\nOK"))
    return [
        Session(SHOP, (_bug_report(SHOP, shop), _follow_up(SHOP))),
        Session(RAILWAY, (_bug_report(RAILWAY, railway), _follow_up(RAILWAY))),
    ]


def short_sessions() -> list[Session]:
    """Returns two sessions of one turn each, which still take turns after the first one's sub-agent has answered."""
    shop = (_delegate(SHOP), _read(SHOP, 0), _fix(SHOP))
    railway = (_test(RAILWAY, "FAILED"), _read(RAILWAY, 0), _read_tests(RAILWAY), _fix(RAILWAY), _test(RAILWAY, "\nOK"))
    return [Session(SHOP, (_bug_report(SHOP, shop),)), Session(RAILWAY, (_bug_report(RAILWAY, railway),))]


def _bug_report(project: Project, steps: tuple[Step, ...]) -> Turn:
    noun = project.nouns[0]
    return Turn(
        f"The {project.name} lists one {noun} too many on each page. Find out why and fix it. "
        "Have a sub-agent check whether the other modules make the same mistake.",
        steps,
        f"`page` in `{project.module(0)}` sliced with `{BUG}`, so each page had one {noun} too many. "
        f"The right slice is `{FIX}`, which the other modules already use.",
    )


def _follow_up(project: Project) -> Turn:
    diff = Step("The user wants to see the change, so I will start with the diff.", Shell("git diff"), FIX)
    return Turn(
        f"Thanks. Show me the diff, and tell me whether the {project.nouns[2]}s' queries cope with an empty list.",
        (diff, _read(project, 2)),
        "The diff is one line. The totals and means return 0 for an empty list, and the maxima raise ValueError.",
    )


def _delegate(project: Project) -> Step:
    search = Shell(f"grep -rn --include='*.py' -e 'page(' -e 'limit' {project.name}")
    turn = Turn(
        f"Search the {project.name} package for every definition and use of `page`. Report which modules return more "
        "than `limit` items, and whether any caller relies on that. Do not change any file.",
        (Step("One search will show both the definitions and the callers.", search, BUG), _read(project, 1)),
        f"Only `{project.module(0)}` has the extra item. Every caller takes the first item, so none relies on it.",
    )
    reasoning = "The search of the other modules needs none of this context, so a sub-agent can do it."
    return Step(reasoning, Delegate(turn), "so none relies on it")


def _list() -> Step:
    return Step("I do not know the layout yet. I will list the files first.", Shell("git ls-files"), "tests/test_")


def _test(project: Project, expected: str) -> Step:
    command = f"{shlex.quote(sys.executable)} -m unittest -v {project.tests(0)}"
    return Step("The notes say how to run the tests. This module's are enough for now.", Shell(command), expected)


def _read(project: Project, index: int) -> Step:
    reasoning = f"I need to see how `{project.module(index)}` defines its queries before I say more."
    return Step(reasoning, Read(project.module(index)), f"class {project.nouns[index].title()}:")


def _read_tests(project: Project) -> Step:
    return Step("The tests will show what a page is meant to hold.", Read(project.tests(0)), "def test_page")


def _fix(project: Project) -> Step:
    reasoning = "A slice already leaves out its upper bound, so adding one is the bug. I will take that out."
    return Step(reasoning, Edit(project.module(0), f"    return {BUG}", f"    return {FIX}"), "success")
