"""Work out, from the words of `milepost run`, the engine's real command and Milepost's settings."""

import secrets
import socket
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from milepost.cli.model_folder import ModelFolder
from milepost.cli.settings import read_settings, user_folder
from milepost.config import BackendSettings, Settings
from milepost.config.errors import ConfigError, quoted
from milepost.config.kinds import choice
from milepost.config.option import Option, Source
from milepost.engines import ENGINES
from milepost.engines.base import Engine
from milepost.engines.launch import LOOPBACK, Command, Launcher

LAUNCHERS = {engine.name: (engine, engine.launcher) for engine in ENGINES if engine.launcher}
ENGINE = Option("engine", choice(LAUNCHERS), "The kind of server, if the program's name does not show it.")
BACKEND_WAIT = "30m"  # a first start may download the model


class Sidecar:
    """One engine's command and folder. Its methods block, and raise ConfigError."""

    def __init__(self, words: Sequence[str], flags: Mapping[str, object], environ: Mapping[str, str]) -> None:
        self._flags, self._environ = flags, environ
        engine, self._launcher_type, start = _recognise(words, flags)
        # Milepost's keys and its line to systemd are not the engine's business.
        passed = {name: value for name, value in environ.items() if not name.startswith(("MILEPOST_", "NOTIFY_SOCKET"))}
        self._as_typed = words, start, passed
        launcher = self._launcher()
        launcher.take_settings()
        self.model = launcher.model()
        root = user_folder(environ, "XDG_CACHE_HOME", "~/.cache") / "milepost" / "models"
        try:
            self.folder = ModelFolder(root, self.model)
            self.budget = self._suitable_budget = self.folder.suitable_budget()
        except OSError as error:
            raise ConfigError(f"cannot use {root}: {error.strerror}; set XDG_CACHE_HOME to another folder") from None
        port, key = _free_port(), secrets.token_hex(24)
        self.backend = BackendSettings(f"http://{LOOPBACK}:{port}", name=engine.name, engine=engine.name)
        settings, _ = self._read()
        self.shares_budget = settings.checkpoint_dir == self.folder.path
        own_words = tuple(launcher.command.words) if launcher.sees_all_flags else ()  # the same under any port
        launcher.prepare(port, key, settings.checkpoint_dir if settings.steer == "store" else None)
        self.command = launcher.command
        options = launcher.options(engine.options_type) if launcher.sees_all_flags else {}
        self.backend = replace(
            self.backend, key=key if launcher.key_variable else None, options=options, command=own_words
        )

    def read_settings(self) -> tuple[Settings, list[str]]:
        """Return the settings, with the engine as their backend and this model's share as their budget."""
        settings, warnings = self._read()
        self.budget = settings.prompt_cache_budget
        return replace(settings, backends=(self.backend,), prompt_cache_budget=self.own_budget()), warnings

    def own_budget(self) -> int:
        return self.folder.share_of(self.budget) if self.shares_budget else self.budget

    def _launcher(self) -> Launcher:
        return self._launcher_type(Command(*self._as_typed))

    def _read(self) -> tuple[Settings, list[str]]:
        defaults: dict[str, object] = {"backend-wait": BACKEND_WAIT, "port": self._launcher_type.default_port}
        if self._launcher_type.saves_slots:
            defaults["steer"] = "store"
            defaults["checkpoint-dir"] = str(self.folder.path)
            defaults["prompt-cache-budget"] = self._suitable_budget
        flags = {**self._launcher().take_settings(), **self._flags, "backend": self.backend.url}
        return read_settings(flags, self._environ, defaults)


def _recognise(words: Sequence[str], flags: Mapping[str, object]) -> tuple[type[Engine], type[Launcher], int]:
    """Find the engine, and where its arguments start. A wrapper such as `nice` or `uv run` may come before it."""
    candidates = list(LAUNCHERS.values())
    if ENGINE.key in flags:
        candidates = [LAUNCHERS[Source(flags, lambda option: option.flag, []).read(ENGINE)]]
    for start, word in enumerate(words, 1):
        for engine, launcher in candidates:
            if launcher.program.fullmatch(Path(word).name):
                return engine, launcher, start
    if ENGINE.key in flags:
        return *candidates[0], 1
    raise ConfigError(
        f"{quoted(words[0])} is not llama-server, vllm or mlx_lm.server. If it starts one of them, name that with "
        "--engine; put any other server behind `milepost serve`"
    )


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as trial:
        return int(trial.getsockname()[1])
