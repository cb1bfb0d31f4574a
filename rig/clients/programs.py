"""The three clients: how each is configured and run headless, and what it calls its tools.

Each is started by the command that `milepost run` prints for it. It keeps its other defaults, except that it stays off
the network and runs the script's tools without asking.
"""

import json
import os
import re
import shlex
from abc import ABC, abstractmethod
from pathlib import Path

from rig.clients.install import NpmPackage
from rig.clients.script import Action, Delegate, Edit, Read, Shell
from rig.clients.streams import ToolCall
from rig.servers import LOOPBACK

MODEL = "tiny"
SLOT_CONTEXT = 131_072  # the clients are told it, and would compact their sessions in a much smaller one


class Client(ABC):
    """A coding agent's command-line program."""

    title: str
    package: NpmPackage
    subagent_header: str  # Only a sub-agent's requests have it.
    delegates_in_background = False

    @abstractmethod
    def configure(self, home: Path) -> dict[str, str]:
        """Keeps the client off the network and from asking questions, and returns the variables that this needs."""

    def environment(self, home: Path, proxy: str) -> dict[str, str]:
        """Returns the whole environment for its printed command. `proxy` refuses whatever it still tries to fetch."""
        path = f"{self.package.install().parent}:{os.environ['PATH']}"
        offline = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "NO_PROXY": LOOPBACK}
        return {"PATH": path, "HOME": str(home), **offline, **self.configure(home)}

    @abstractmethod
    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        """Returns the arguments that run one turn, in a new session or in the project's latest."""

    @abstractmethod
    def tool_call(self, action: Action, project: Path) -> ToolCall:
        """Returns the call that makes this client take `action`."""

    def wait_call(self, result: str) -> ToolCall:
        """Returns the call that waits for the background sub-agent that a tool's `result` names."""
        raise NotImplementedError


class ClaudeCode(Client):
    """Claude Code, which uses the Messages API."""

    title = "Claude Code"
    package = NpmPackage("@anthropic-ai/claude-code", "2.1.358", "claude")
    subagent_header = "x-claude-code-agent-id"

    def configure(self, home: Path) -> dict[str, str]:
        return {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["-p", prompt, "--allowedTools", "Agent,Bash,Edit,Read", *(["--continue"] if resume else [])]

    def tool_call(self, action: Action, project: Path) -> ToolCall:
        match action:
            case Shell(command):
                return ToolCall("Bash", {"command": command})
            case Read(path):
                return ToolCall("Read", {"file_path": str(project / path)})
            case Edit(path, old, new):
                return ToolCall("Edit", {"file_path": str(project / path), "old_string": old, "new_string": new})
            case Delegate(turn):
                task = {"description": "Search the package", "prompt": turn.prompt, "subagent_type": "Explore"}
                return ToolCall("Agent", {**task, "run_in_background": False})


class Codex(Client):
    """Codex, which uses the Responses API."""

    title = "Codex"
    package = NpmPackage("@openai/codex", "0.177.3", "codex")
    subagent_header = "x-openai-subagent"
    delegates_in_background = True

    def configure(self, home: Path) -> dict[str, str]:
        settings = {
            "approval_policy": "never",
            "sandbox_mode": "danger-full-access",  # Its sandbox needs user namespaces, which containers often lack.
            "check_for_update_on_startup": False,
            "analytics.enabled": False,
            "feedback.enabled": False,
            "features.plugins": False,
            "features.apps": False,
        }
        path = home / ".codex" / "config.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
        return {}

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["exec", *(["resume", "--last"] if resume else []), prompt]

    def tool_call(self, action: Action, project: Path) -> ToolCall:
        match action:
            case Shell(command):
                return ToolCall("exec_command", {"cmd": command})
            case Read(path):
                return ToolCall("exec_command", {"cmd": f"cat {shlex.quote(path)}"})
            case Edit(path, old, new):
                patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch"
                return ToolCall("exec_command", {"cmd": f"apply_patch <<'EOF'\n{patch}\nEOF"})
            case Delegate(turn):
                return ToolCall("spawn_agent", {"message": turn.prompt}, namespace="multi_agent_v1")

    def wait_call(self, result: str) -> ToolCall:
        agents = re.findall(r"agent_id\W+([0-9a-f-]{36})", result)
        return ToolCall("wait_agent", {"targets": agents, "timeout_ms": 120_000}, namespace="multi_agent_v1")


class OpenCode(Client):
    """OpenCode, which uses chat completions."""

    title = "OpenCode"
    package = NpmPackage("opencode-ai", "1.19.5", "opencode")
    subagent_header = "x-parent-session-id"

    def configure(self, home: Path) -> dict[str, str]:
        downloads = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        return {f"OPENCODE_DISABLE_{download}": "1" for download in downloads}

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["run", *(["--continue"] if resume else []), prompt]

    def tool_call(self, action: Action, project: Path) -> ToolCall:
        match action:
            case Shell(command):
                return ToolCall("bash", {"command": command})
            case Read(path):
                return ToolCall("read", {"filePath": str(project / path)})
            case Edit(path, old, new):
                return ToolCall("edit", {"filePath": str(project / path), "oldString": old, "newString": new})
            case Delegate(turn):
                task = {"description": "Search the package", "prompt": turn.prompt, "subagent_type": "explore"}
                return ToolCall("task", task)


CLIENTS: dict[str, Client] = {"claude-code": ClaudeCode(), "codex": Codex(), "opencode": OpenCode()}
