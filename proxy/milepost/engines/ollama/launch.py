"""The command and variables of `ollama serve`, for `milepost run`."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from milepost.config.errors import ConfigError
from milepost.core.errors import Advice
from milepost.engines.launch import LOOPBACK, Additions, Launcher
from milepost.engines.llamacpp.flags import SLOT_SAVE_PATH
from milepost.engines.ollama.api import keep_alive_seconds
from milepost.engines.ollama.gate import CLOSED

HOST = "OLLAMA_HOST"
SERVE_COMMANDS = {"serve", "start"}
DEFAULT_PORT = 11434
SCHEME_PORTS = {"http": 80, "https": 443}
MAX_PORT = 65535
MIN_KEEP_ALIVE = 10.0  # seconds; a model must outlast the restore between its load and its request

_HOST_AND_PORT = re.compile(r"(?P<host>\[.*\]|[^:]*):(?P<port>[^:]*)")

WITH_TENANTS = Advice(
    "It saves no conversations, since there are tenants, whose models could share one process",
    "Run an Ollama for each tenant, or use llama-server.",
)
BRIEF_KEEP_ALIVE = Advice(
    "It saves no conversations, since it unloads a model before that could be saved",
    "Set OLLAMA_KEEP_ALIVE to a minute or more.",
)
CONFINED = Advice(
    "It saves no conversations, since a snap cannot see Milepost's folder",
    "Install Ollama in another way.",
)


class OllamaLauncher(Launcher):
    """Ollama takes no flags and no key, so only its loopback port keeps it private."""

    program = re.compile("ollama")
    compiled = True
    inner_ports = True
    saves_slots = True
    default_port = DEFAULT_PORT

    def take_settings(self) -> dict[str, object]:
        """Return the address in OLLAMA_HOST as Milepost's. Raises ConfigError for a client."""
        if self.sees_all_flags and SERVE_COMMANDS.isdisjoint(self.command.arguments):
            raise ConfigError(
                "Milepost stands before Ollama's server; try: milepost run -- ollama serve"
            )
        if not self._variable(HOST):
            return {}
        host, port = address_in(self._variable(HOST))
        return {"host": host, "port": port}

    def model(self) -> str:
        """Return one name for all of its models, which share a folder."""
        return "ollama"

    def port(self) -> str:
        """Return the port on which it listens."""
        _, port = address_in(self._variable(HOST))
        return str(port)

    def allowed_origins(self) -> Sequence[str]:
        """List the web origins that the user has allowed, besides the local ones."""
        return self._variable("OLLAMA_ORIGINS").lower().replace(",", " ").split()

    def prepare(self, additions: Additions) -> None:
        """Set the private address, and the folder for slots, which its runners inherit."""
        self.command.add_variable(HOST, f"{LOOPBACK}:{additions.port}")
        if not additions.saves:
            return
        self.why_no_saves = self._obstacle(additions)
        if self.why_no_saves is None:
            # A runner does not start unless it finds this folder. So it is the private folder
            # itself, which a runner that `sudo` has made another user's can still find.
            gate = additions.folder.file("any").parent
            gate.chmod(CLOSED)
            self.command.add_variable(SLOT_SAVE_PATH.variable, str(gate))

    def _obstacle(self, additions: Additions) -> Advice | None:
        """Return why this command's conversations cannot be saved, or None."""
        if additions.has_tenants:
            return WITH_TENANTS
        keep_alive = keep_alive_seconds(self._variable("OLLAMA_KEEP_ALIVE"))
        if keep_alive is not None and keep_alive < MIN_KEEP_ALIVE:
            return BRIEF_KEEP_ALIVE
        search_path = self.command.environ.get("PATH")
        for word in self.command.program:
            if Path(shutil.which(word, path=search_path) or word).resolve().name == "snap":
                return CONFINED
        return None

    def _variable(self, name: str) -> str:
        """Return a variable as Ollama reads it, without any spaces and quotes around it."""
        return self.command.environ.get(name, "").strip().strip("\"'")


def address_in(value: str) -> tuple[str, int]:
    """Return the host and port on which Ollama listens, given OLLAMA_HOST."""
    scheme, _, rest = value.strip().rpartition("://")
    authority, _, _ = rest.partition("/")
    port = SCHEME_PORTS.get(scheme, DEFAULT_PORT)
    found = _HOST_AND_PORT.fullmatch(authority)
    if found is None:
        return authority.strip("[]") or LOOPBACK, port
    if found["port"].isdecimal() and int(found["port"]) <= MAX_PORT:
        port = int(found["port"])
    return found["host"].strip("[]") or "0.0.0.0", port
