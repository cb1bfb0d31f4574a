"""The command line of `vllm serve`, for `milepost run`."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from milepost.config.engine_link import SOCKET_NAME
from milepost.config.errors import ConfigError
from milepost.config.pipes import rereadable
from milepost.engines.launch import HOST, LOOPBACK, MODEL, OFF, PORT, Additions, Flag, Launcher

KEY = Flag(("--api-key",), "VLLM_API_KEY", several=True)
CONFIG = Flag(("--config",))
SOCKET = Flag(("--uds",))
DETAILS = Flag(
    ("--enable-prompt-tokens-details",),
    switch=True,
    negations=("--no-enable-prompt-tokens-details",),
)
EVENTS = Flag(("--kv-events-config",))
NEEDS_PORTS = Flag(("--data-parallel-multi-port-external-lb",), switch=True)
# These may spread the engine over several machines, which must then reach VLLM_HOST_IP.
DISTRIBUTING = Flag(("--nnodes", "-n", "--data-parallel-address", "-dpa", "--kv-transfer-config"))
EXECUTORS = (Flag(("--distributed-executor-backend",)), Flag(("--data-parallel-backend", "-dpb")))
# vLLM gives each data-parallel rank its own endpoint only if "inproc" or "tcp" occurs in the name.
EVENT_SOCKETS = {"endpoint": "inproc-events", "replay_endpoint": "inproc-replay"}


class VllmLauncher(Launcher):
    """The launcher of vLLM, which puts it and its KV events on Unix sockets in a private folder.

    A key would not do. It guards only some routes, and neither `/invocations`, which generates,
    nor the events.
    """

    program = re.compile(r"vllm(\.entrypoints\..*)?")
    public: ClassVar[Mapping[str, Flag]] = {
        "host": HOST,
        "port": PORT,
        "tls-cert": Flag(("--ssl-certfile",)),
        "tls-key": Flag(("--ssl-keyfile",)),
    }
    refused = (SOCKET, Flag(("--ssl-cert-reqs",)))
    key_variable = KEY.variable
    inner_ports = True
    default_port = 8000

    @classmethod
    def of_process(cls, words: Sequence[str], environ: Mapping[str, str]) -> Self | None:
        """Return a launcher for a running vLLM's command, without reading its config file."""
        running = super().of_process(words, environ)
        if running:
            running.command.take(CONFIG)  # a script's path may start from another folder
        return running

    def model(self) -> str:
        """Name the model: by `--model`, by the word after `serve`, or by the config file."""
        if named := self.command.value(MODEL):
            return named
        match self.command.arguments:
            case [_serve, word, *_] if word and not word.startswith("-"):
                return word
        return super().model()

    def prepare(self, additions: Additions) -> None:
        """Add the private sockets, and the flags for counts and KV events. Raises OSError."""
        super().prepare(additions)
        if self._config:
            self._copy_config(additions.folder.file("config.yaml"))
        if self._value(NEEDS_PORTS) in OFF:
            self.command.add(*SOCKET.names, str(additions.folder.file(SOCKET_NAME)))
        if self._value(DETAILS) is None:
            self.command.add(*DETAILS.names)
        if self._may_publish_events():
            events: dict[str, object] = {"enable_kv_cache_events": True}
            for field, name in EVENT_SOCKETS.items():
                events[field] = f"ipc://{additions.folder.file(name)}"
            self.command.add_variable("VLLM_HOST_IP", LOOPBACK)
            self.command.add(*EVENTS.names, json.dumps(events))

    def _take_keys(self) -> list[str]:
        """Return the keys of the first source that has any: the flag, the file or the variable."""
        inherited = self.command.environ.pop(KEY.variable, "")
        keys = self.command.take(KEY) or self._configured(KEY) or [inherited]
        return [key for key in keys if key]

    def _give_key(self, additions: Additions) -> None:
        """Set a key only if needed, since a script may use its own if the variable is unset."""
        if additions.guarded or self._value(NEEDS_PORTS) not in OFF:
            super()._give_key(additions)

    def _may_publish_events(self) -> bool:
        """Tell whether Milepost may set up events: the user has not, and all ranks are local."""
        flags = [word.replace("_", "-") for word in self.command.arguments]
        is_on_command_line = any(flag.startswith(EVENTS.names) for flag in flags)
        if self._configured(EVENTS) or is_on_command_line:
            return False
        if find_spec("zmq") is None:
            return False
        if self._value(DISTRIBUTING) or any(self._value(flag) == "ray" for flag in EXECUTORS):
            return False
        return self.command.environ.get("VLLM_HOST_IP", LOOPBACK) == LOOPBACK

    def _copy_config(self, path: Path) -> None:
        """Give the engine its config file without the settings that have become Milepost's."""
        taken = {name for flag in (KEY, *self.public.values()) for name in flag.names}
        config = self._config
        kept = {name: value for name, value in config.items() if _flag_name(name) not in taken}
        path.write_bytes(msgspec.yaml.encode(kept))
        self.command.take(CONFIG)
        self.command.add(*CONFIG.names, str(path))

    def _value(self, flag: Flag) -> str | None:
        """Return a flag's last value. The command line overrides the config file."""
        return next(reversed(self._configured(flag) + self.command.values(flag)), None)

    def _configured(self, flag: Flag) -> list[str]:
        """List the values that the config file gives a flag, as the command line would."""
        values: list[str] = []
        for name, value in self._config.items():
            if _flag_name(name) not in flag.names:
                continue
            if isinstance(value, list):
                values += map(str, value)
            elif isinstance(value, bool):
                values.append(str(value).lower())
            else:
                values.append(str(value))
        return values

    @cached_property
    def _config(self) -> dict[str, Any]:
        """Return the settings in the engine's `--config` file. Raises ConfigError."""
        name = self.command.value(CONFIG)
        if name is None:
            return {}
        try:
            return msgspec.yaml.decode(rereadable(Path(name)).read_bytes(), type=dict[str, Any])
        except OSError as error:
            problem = f"cannot read {name}: {error.strerror}"
        except msgspec.MsgspecError:  # its message may quote a key
            problem = f"{name} is not a YAML table of settings"
        raise ConfigError(f"the engine's --config: {problem}")


def _flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")
