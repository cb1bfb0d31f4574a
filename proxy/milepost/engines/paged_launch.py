"""What the command lines of vLLM and SGLang have in common, above all a YAML file of flags."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from milepost.config.errors import ConfigError
from milepost.config.pipes import rereadable
from milepost.engines.launch import HOST, MODEL, PORT, Flag, Launcher, PrivateFolder

CONFIG = Flag(("--config",))


class PagedLauncher(Launcher):
    """The launcher of a server whose flags may also stand in its `--config` file."""

    key_flag: ClassVar[Flag]
    model_flag: ClassVar[Flag] = MODEL
    public: ClassVar[Mapping[str, Flag]] = {
        "host": HOST,
        "port": PORT,
        "tls-cert": Flag(("--ssl-certfile",)),
        "tls-key": Flag(("--ssl-keyfile",)),
    }
    inner_ports = True

    @classmethod
    def of_process(cls, words: Sequence[str], environ: Mapping[str, str]) -> Self | None:
        """Return a launcher for a running server's command, without reading its config file."""
        running = super().of_process(words, environ)
        if running:
            running.command.take(CONFIG)  # a script's path may start from another folder
        return running

    def model(self) -> str:
        """Name the model: by its flag, by the word after `serve`, or by the config file."""
        if named := self.command.value(self.model_flag):
            return named
        match self.command.arguments:
            case [verb, word, *_] if word and not verb.startswith("-") and not word.startswith("-"):
                return word
        return self._value(self.model_flag) or ""

    def _copy_config(self, folder: PrivateFolder, added: Mapping[str, str]) -> None:
        """Give the engine its config file without the settings that have become Milepost's.

        The copy has the `added` settings too, which other users cannot see. Raises OSError.
        """
        config = self._config
        if not config and not added:
            return
        taken = {name for flag in (self.key_flag, *self.public.values()) for name in flag.names}
        kept = {name: value for name, value in config.items() if _flag_name(name) not in taken}
        path = folder.file("config.yaml")
        path.write_bytes(msgspec.yaml.encode({**kept, **added}))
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
