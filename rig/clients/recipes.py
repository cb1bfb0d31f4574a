"""Run a client exactly as its section of docs/clients.md says, with Milepost's real address in place of the page's.

A recipe has files, each a fenced block after "In `PATH`:", and one indented command. The rig adds only what runs a turn
with no terminal, and what turns telemetry and update checks off.
"""

import asyncio
import json
import os
import re
import shlex
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rig.clients import aider
from rig.clients.install import CondaPackage, NpmPackage, PythonPackage
from rig.clients.programs import OpenCode
from rig.clients.projects import SHOP
from rig.clients.turns import ANSWER, engine_command
from rig.paced import Pace
from rig.run_server import RunServer
from rig.servers import LOOPBACK, Argument, free_port
from rig.tools import ROOT

PAGE = ROOT / "docs" / "clients.md"
# What the page calls them.
ADDRESS = "127.0.0.1:8800"
KEY = "KEY"
MODEL = "local"

NODE = CondaPackage("nodejs", "22")  # Qwen Code needs a later one than Debian has
PACE = Pace(prefill=20_000, step_ms=1)
TURN_TIMEOUT = 300
_FILE = re.compile(r"^In `([^`]+)`:\n\n```\w+\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^    (\S.*)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Recipe:
    """What the page tells a user to write and to type."""

    files: dict[str, str]  # by path: in the home folder after `~/`, or else in the project
    command: str


@dataclass(frozen=True, slots=True)
class Agent:
    """A client with a recipe, and how to run one of its turns."""

    title: str  # of its section
    package: NpmPackage | PythonPackage
    before_prompt: tuple[str, ...]  # the arguments that the prompt follows
    resuming: str  # the flag that goes on with the latest session
    offline: Mapping[str, str] = field(default_factory=dict)  # variables
    offline_files: Mapping[str, str] = field(default_factory=dict)  # in the home folder

    def recipe(self, address: str = ADDRESS) -> Recipe:
        section = PAGE.read_text().split(f"\n## {self.title}\n")[1].split("\n## ")[0].replace(ADDRESS, address)
        (command,) = _COMMAND.findall(_FILE.sub("", section))
        return Recipe(dict(_FILE.findall(section)), command)

    def install(self, home: Path) -> list[Path]:
        """Return the folders that its command needs on PATH, after installing what is missing."""
        if isinstance(self.package, NpmPackage):
            return [self.package.install().parent, NODE.install()]
        script = home / "bin" / self.package.module
        script.parent.mkdir(parents=True, exist_ok=True)
        script.write_text(f'#!/bin/sh\nexec {shlex.join(self.package.install())} "$@"\n')
        script.chmod(0o700)
        return [script.parent]


_QWEN_OFFLINE = {"general": {"enableAutoUpdate": False}, "privacy": {"usageStatisticsEnabled": False}}
AGENTS = {
    "opencode": Agent("OpenCode", OpenCode.package, ("run",), "--continue", OpenCode().configure(Path())),
    "qwen-code": Agent(
        "Qwen Code",
        NpmPackage("@qwen-code/qwen-code", "0.24.4", "qwen"),
        ("--prompt",),
        "--continue",
        {"QWEN_USAGE_STATISTICS_ENABLED": "false", "QWEN_CODE_SYSTEM_SETTINGS_PATH": "{home}/offline.json"},
        {"offline.json": json.dumps(_QWEN_OFFLINE)},
    ),
    "pi": Agent(
        "pi",
        NpmPackage("@mariozechner/pi-coding-agent", "0.73.1", "pi"),
        ("--print",),
        "--continue",
        {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"},
    ),
    "continue": Agent(
        "Continue",
        NpmPackage("@continuedev/cli", "1.5.47", "cn"),
        ("--print",),
        "--resume",
        {"CONTINUE_METRICS_ENABLED": "0", "CONTINUE_CLI_ENABLE_TELEMETRY": "0", "CONTINUE_CLI_AUTO_UPDATED": "true"},
    ),
    "aider": Agent(
        "Aider",
        aider.PACKAGE,
        (*aider.OFFLINE, *aider.UNATTENDED, "--message"),
        "--restore-chat-history",
        {"LITELLM_LOCAL_MODEL_COST_MAP": "True"},
    ),
}


class Workplace:
    """A home folder and a project, set up by an agent's recipe."""

    def __init__(self, agent: Agent, server: RunServer) -> None:
        self.agent = agent
        self.home = (server.folder / agent.title.replace(" ", "-")).resolve()
        self.project = self.home / SHOP.name
        self._recipe = agent.recipe(server.name)
        SHOP.write(self.project)
        files = {self.home / name: text for name, text in agent.offline_files.items()}
        for name, text in self._recipe.files.items():
            if name.startswith("~/"):
                files[self.home / name.removeprefix("~/")] = text
            else:
                files[self.project / name] = text
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    async def take_turn(self, prompt: str, *, resume: bool = False, time_zone: str = "UTC") -> None:
        """Run the recipe's command for one turn, and raise RuntimeError unless it prints the engine's answer."""
        arguments = [*self.agent.before_prompt, prompt]
        if resume:
            arguments.append(self.agent.resuming)
        environment = await asyncio.to_thread(self._environment)
        process = await asyncio.create_subprocess_shell(
            f"{self._recipe.command} {shlex.join(arguments)}",
            cwd=self.project,
            env={**environment, "TZ": time_zone},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            process_group=0,
        )
        output = asyncio.create_task(process.communicate())
        try:
            await asyncio.wait([output], timeout=TURN_TIMEOUT)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        printed = (await output)[0].decode(errors="replace")
        if process.returncode != 0 or ANSWER not in printed:
            raise RuntimeError(
                f"{self.agent.title} got no answer, with status {process.returncode}:\n{printed[-3000:]}"
            )

    def _environment(self) -> dict[str, str]:
        """Return the agent's variables. Whatever it still tries to fetch goes to a proxy that is not there."""
        path = os.pathsep.join([*map(str, self.agent.install(self.home)), os.environ["PATH"]])
        nowhere = f"http://{LOOPBACK}:{free_port()}"
        offline = {name: value.format(home=self.home) for name, value in self.agent.offline.items()}
        proxies = {"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere, "NO_PROXY": LOOPBACK}
        return {"PATH": path, "HOME": str(self.home), **proxies, **offline}


def recipe_server(folder: Path, *flags: Argument) -> RunServer:
    """Return `milepost run` with the page's key and model, before a paced engine that writes down its prompts."""
    (folder / "prompts").mkdir(parents=True, exist_ok=True)
    engine = [*engine_command(), "--alias", MODEL, "--api-key", KEY, "--log-prompts-dir", folder / "prompts"]
    return RunServer(engine, *flags, folder=folder, env=PACE.environment())


def take_prompts(server: RunServer) -> list[str]:
    """Return the prompts that the engine has been given since the last call, in order, as its template wrote them."""
    paths = sorted((server.folder / "prompts").iterdir())
    prompts = [path.read_text(errors="replace") for path in paths]
    for path in paths:
        path.unlink()
    return prompts
