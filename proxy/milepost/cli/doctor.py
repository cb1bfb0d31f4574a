"""`milepost doctor` checks the settings and the backends, and prints what to change."""

import asyncio
import os
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from milepost import logs
from milepost.admin.checkup import Check, checkup
from milepost.cli.flags import read_flags
from milepost.cli.settings import read_settings
from milepost.config import Settings
from milepost.config.kinds import BOOLEAN
from milepost.config.option import Option
from milepost.config.settings import CONFIG, OPTIONS

TRIAL = Option(
    "trial",
    BOOLEAN,
    "also save and restore a short prompt, which overwrites one slot on each backend",
)
STYLES = {"ok": "green", "advice": "yellow", "problem": "bold red"}
LEVEL_WIDTH = 8  # columns


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    purpose = "Check the settings, Redis, the tokenizer and each backend."
    flags = read_flags(
        arguments,
        (TRIAL, CONFIG, *OPTIONS),
        prog="milepost doctor",
        usage="%(prog)s [--trial] [the flags of `milepost serve`]",
        description=f"{purpose} The status is 1 if there is a problem.",
    )
    settings, warnings = read_settings(flags, os.environ)
    logs.configure("warning", "console")
    return asyncio.run(_report(settings, warnings, trial=flags.get(TRIAL.key) is True))


async def _report(settings: Settings, warnings: Sequence[str], trial: bool) -> int:
    """Print each check as it ends. Return 1 if any found a problem, and otherwise 0."""
    console = Console(highlight=False, soft_wrap=True)
    for warning in warnings:
        _show(console, Check("advice", "config", warning))
    status = 0
    async for check in checkup(settings, trial):
        _show(console, check)
        if check.level == "problem":
            status = 1
    return status


def _show(console: Console, check: Check) -> None:
    """Print a check's level and finding, with the fix below them."""
    level = (check.level.ljust(LEVEL_WIDTH), STYLES[check.level])
    finding = logs.escape(f"{check.subject}: {check.message}")
    console.print(Text.assemble(level, finding))
    if check.fix:
        console.print(Text(" " * LEVEL_WIDTH + logs.escape(check.fix)))
