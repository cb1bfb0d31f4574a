"""`milepost doctor` checks the settings and the backends, and prints what to change.

A `milepost run` keeps its engine private, so for one of those the doctor asks the admin API.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from rich.console import Console
from rich.text import Text

from milepost import logs
from milepost.admin.checkup import Check, checkup
from milepost.cli.admin_client import AdminClient, CallFailed
from milepost.cli.flags import read_flags
from milepost.cli.running import Running, find_running, run_at
from milepost.cli.settings import read_settings
from milepost.config import Settings
from milepost.config.errors import ConfigError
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
SOUND_STATES = ("up", "busy", "unloaded")


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    purpose = "Check the settings, Redis, the tokenizer and each backend."
    bare = "Without a backend, check each `milepost run` that is running."
    flags = read_flags(
        arguments,
        (TRIAL, CONFIG, *OPTIONS),
        prog="milepost doctor",
        usage="%(prog)s [--trial] [the flags of `milepost serve`]",
        description=f"{purpose}\n{bare}\nThe status is 1 if there is a problem.",
    )
    running = find_running(os.environ)
    defaults: dict[str, object] = {}
    if running:
        defaults["backend"] = [found.url for found in running]
    settings, warnings = read_settings(flags, os.environ, defaults)
    logs.configure("warning", "console")
    checks = _checks(settings, running, trial=flags.get(TRIAL.key) is True)
    return asyncio.run(_report(checks, warnings))


async def _checks(
    settings: Settings, running: Sequence[Running], *, trial: bool
) -> AsyncIterator[Check]:
    """Check each backend that is a run by its admin API, and the others as `serve` would."""
    others = []
    for backend in settings.backends:
        found = run_at(running, backend.url)
        if found is None:
            others.append(backend)
            continue
        for check in await _check_run(found):
            yield check
    if others:
        async for check in checkup(replace(settings, backends=tuple(others)), trial):
            yield check


async def _check_run(running: Running) -> list[Check]:
    """Report what a run knows of its engine. It has tried the engine's files already."""
    client = AdminClient(running.url, running.admin_key, running.tls_cert)
    try:
        stats = await client.stats()
        backends = await client.page("backends?limit=1000")
    except (CallFailed, ConfigError) as error:
        return [Check("problem", running.url, str(error))]

    summary = f"`milepost run` on {running.model}, --steer {stats['steer']}"
    checks = [Check("ok", running.url, summary)]
    for backend in backends["items"]:
        message = f"is {backend['state']}"
        if backend["state"] not in SOUND_STATES:
            fix = "The terminal or the log of `milepost run` has the engine's own messages."
            checks.append(Check("problem", backend["name"], message, fix))
            continue
        if backend["models"]:
            message += f", serving {', '.join(backend['models'])}"
        checks.append(Check("ok", backend["name"], message))
    for finding in stats["findings"]:
        subject = finding["backend"] or "clients"
        checks.append(Check("advice", subject, finding["title"], finding["fix"]))
    return checks


async def _report(checks: AsyncIterator[Check], warnings: Sequence[str]) -> int:
    """Print each check as it ends. Return 1 if any found a problem, and otherwise 0."""
    console = Console(highlight=False, soft_wrap=True)
    for warning in warnings:
        _show(console, Check("advice", "config", warning))
    status = 0
    async for check in checks:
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
