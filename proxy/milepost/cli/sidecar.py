"""Work out, from the words of `milepost run`, the engine's real command and Milepost's settings."""

import secrets
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from milepost.cli.folder_owner import Owner
from milepost.cli.model_folder import ModelFolder
from milepost.cli.settings import read_over_defaults, user_folder
from milepost.cli.slot_claims import SlotClaim
from milepost.cli.typed_command import repeatable
from milepost.config import BackendSettings, Settings
from milepost.config.engine_link import EngineLink
from milepost.config.errors import ConfigError, quoted
from milepost.config.kinds import choice
from milepost.config.option import Option, Source
from milepost.engines import ENGINES
from milepost.engines.base import Engine
from milepost.engines.launch import LOOPBACK, Additions, Command, Keying, Launcher, PrivateFolder
from milepost.store.io.ram_folder import RamFolder
from milepost.store.limits import MAX_RAM_BYTES

LAUNCHERS = {engine.name: (engine, engine.launcher) for engine in ENGINES if engine.launcher}
ENGINE = Option("engine", choice(LAUNCHERS), "The kind of server, if the program's name does not show it.")
BACKEND_WAIT = "30m"  # a first start may download the model


class Sidecar:
    """One engine's command and folder. Its methods block, and raise ConfigError."""

    def __init__(self, words: Sequence[str], flags: Mapping[str, object], environ: Mapping[str, str]) -> None:
        self._flags, self._environ = flags, environ
        words, variables = repeatable(words, environ)
        self._engine, self._launcher_type, start = _recognise(words, flags)
        self._as_typed = words, start, variables
        self.link = EngineLink()
        self.port = _free_port()
        self.key = secrets.token_hex(24)
        self._url = f"http://{LOOPBACK}:{self.port}"
        self._private_folder = PrivateFolder()

        launcher = self._new_launcher()
        settings, self.warnings, given = self._read(launcher)
        self.model = launcher.model()
        self._own_words = tuple(launcher.command.words)  # the same under any port
        root = user_folder(environ, "XDG_CACHE_HOME", "~/.cache") / "milepost" / "models"
        try:
            self.folder = ModelFolder(root, self.model, self.owner(settings))
            self._suitable_budget = self.folder.suitable_budget()
        except OSError as error:
            raise ConfigError(f"cannot use {root}: {error.strerror}; set XDG_CACHE_HOME to another folder") from None
        self.shares_budget = self._launcher_type.saves_slots and settings.checkpoint_dir is None
        self.claim = None  # on its files in a folder of the user's own
        if settings.checkpoint_dir and settings.steer == "store" and not settings.redis:
            self.claim = SlotClaim(settings.checkpoint_dir, self.folder.path)
        self._ram_folder = None
        budget = settings.prompt_cache_budget if "prompt_cache_budget" in given else self._suitable_budget
        if self._should_own_memory(settings, budget) and launcher.can_lend_memory():
            self._ram_folder = RamFolder.make(environ)
        self._prepare(launcher, self._with_folder(settings), Keying.CAUTIOUS)
        self.settings = self._completed(settings, given)

    @property
    def command(self) -> Command:
        return self.launcher.command

    @property
    def budget(self) -> int:
        """Return the budget of all models together, or of the user's own folder."""
        return self._given_budget or self._suitable_budget

    @property
    def ram_path(self) -> Path | None:
        """Return the folder in RAM in which the engine saves, if Milepost owns its memory."""
        return self._ram_folder.path if self._ram_folder else None

    def owner(self, settings: Settings) -> Owner:
        return Owner.of(settings, self.model, self._own_words)

    def read_settings(self) -> tuple[Settings, list[str]]:
        """Read the settings again, for a reload."""
        settings, warnings, given = self._read(self._new_launcher())
        return self._completed(settings, given), warnings

    def prepare_again(self, settings: Settings, keying: Keying) -> None:
        """Make the command for another start, and whatever folders have been deleted since the last."""
        with suppress(OSError):  # the engine will say so, if it needs them
            self.folder.restore()
            if settings.checkpoint_dir:
                settings.checkpoint_dir.mkdir(mode=0o700, exist_ok=True)
        launcher = self._new_launcher()
        launcher.take_settings()
        self._prepare(launcher, settings, keying)

    def lacks_tenants_flags(self, settings: Settings) -> bool:
        """Tell whether a reload has added the first tenant, for whom the engine would be given other flags."""
        return self.launcher.saves_slots and bool(settings.tenants) and not self._prepared_for_tenants

    def own_budget(self, *, trim: bool) -> int:
        """Return this model's share of the budget. A default one grows when the disk has been freed."""
        with suppress(OSError):
            self._suitable_budget = max(self._suitable_budget, self.folder.suitable_budget())
            if self.shares_budget:
                return self.folder.share_of(self.budget, trim=trim)
            if self.claim:
                return self.claim.share_of(self.budget, trim=trim)
        return self.budget

    def close(self) -> None:
        self._private_folder.remove()
        if self._ram_folder:
            self._ram_folder.close()
        if self.claim:
            self.claim.close()
        self.folder.close()

    def _should_own_memory(self, settings: Settings, budget: int) -> bool:
        """Tell whether the store would hold as much as the engine's prompt cache, in a folder of Milepost's own."""
        saves = settings.steer == "store" and settings.prompt_cache > 0 and not settings.redis
        return saves and self.shares_budget and budget >= MAX_RAM_BYTES

    def _new_launcher(self) -> Launcher:
        return self._launcher_type(Command(*self._as_typed))

    def _read(self, launcher: Launcher) -> tuple[Settings, list[str], Collection[str]]:
        defaults: dict[str, object] = {"backend-wait": BACKEND_WAIT, "port": launcher.default_port}
        if launcher.saves_slots:
            defaults["steer"] = "store"
        flags = {**launcher.take_settings(), **self._flags, "backend": self._url}
        return read_over_defaults(flags, self._environ, defaults)

    def _with_folder(self, settings: Settings) -> Settings:
        if self._launcher_type.saves_slots and settings.checkpoint_dir is None:
            return replace(settings, checkpoint_dir=self.folder.path)
        return settings

    def _completed(self, settings: Settings, given: Collection[str]) -> Settings:
        """Return the settings with the engine as their backend, and this model's share as their budget."""
        self._given_budget = settings.prompt_cache_budget if "prompt_cache_budget" in given else None
        budget = self.own_budget(trim=False)
        return replace(self._with_folder(settings), backends=(self.backend,), prompt_cache_budget=budget)

    def _prepare(self, launcher: Launcher, settings: Settings, keying: Keying) -> None:
        self._private_folder.remove()
        self._private_folder = PrivateFolder()
        additions = Additions(
            self.port,
            self.key,
            keying,
            self._private_folder,
            self.ram_path or settings.checkpoint_dir,
            saves=settings.steer == "store",
            guarded=settings.guarded,
            has_tenants=bool(settings.tenants),
            owns_memory=self.ram_path is not None,
        )
        try:
            launcher.prepare(additions)
        except OSError as error:
            raise ConfigError(f"cannot make a temporary folder: {error.strerror}; set TMPDIR to another") from None
        self.launcher = launcher
        self._prepared_for_tenants = additions.has_tenants
        self.link.folder = self._private_folder.made
        self.backend = BackendSettings(
            self._url,
            name=self._engine.name,
            engine=self._engine.name,
            key=self.key if launcher.key_variable else None,
            options=launcher.options(self._engine.options_type),
            command=self._own_words if launcher.sees_all_flags else (),
            link=self.link,
        )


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
