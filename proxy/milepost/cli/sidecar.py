"""Work out, from the words of `milepost run`, the engine's real command and Milepost's settings."""

import secrets
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from milepost.cli.folder_owner import Owner
from milepost.cli.model_folder import ModelFolder
from milepost.cli.settings import models_folder, read_over_defaults
from milepost.cli.slot_claims import SlotClaim
from milepost.cli.typed_command import repeatable
from milepost.config import BackendSettings, Settings, User
from milepost.config.engine_link import EngineLink
from milepost.config.errors import ConfigError, quoted
from milepost.config.kinds import choice
from milepost.config.option import Option, Source
from milepost.engines import ENGINES
from milepost.engines.base import Engine
from milepost.engines.launch import LOOPBACK, Additions, Command, Keying, Launcher, PrivateFolder
from milepost.store.io.ram_folder import RamFolder
from milepost.store.limits import MAX_RAM_BYTES

# The engines that Milepost can start, each with its launcher.
LAUNCHERS = {engine.name: (engine, engine.launcher) for engine in ENGINES if engine.launcher}
ENGINE = Option(
    "engine", choice(LAUNCHERS), "The kind of server, if the program's name does not show it."
)
BACKEND_WAIT = "30m"  # a first start may download the model


class _Recognised(NamedTuple):
    """The engine that a command starts."""

    engine: type[Engine]
    launcher: type[Launcher]
    arguments_start: int  # the position of the first word after the engine's program


class Sidecar:
    """What one `milepost run` has for its engine: a command, a private port and key, and folders.

    The methods block, and raise ConfigError.
    """

    def __init__(
        self, words: Sequence[str], flags: Mapping[str, object], environ: Mapping[str, str]
    ) -> None:
        self._flags = flags
        self._environ = environ
        self._typed_words, self._variables = repeatable(words, environ)
        recognised = _recognise(self._typed_words, flags)
        self._engine = recognised.engine
        self._launcher_type = recognised.launcher
        self._arguments_start = recognised.arguments_start
        self.link = EngineLink()
        self.port = _free_port()
        self.key = secrets.token_hex(24)
        self._url = f"http://{LOOPBACK}:{self.port}"
        self._private_folder = PrivateFolder()
        self.seen: Launcher | None = None  # see `Additions`

        launcher = self._new_launcher()
        self.link.public = launcher.public_face()
        settings, self.warnings, given = self._read(launcher)
        self.model = launcher.model()
        self._own_words = tuple(launcher.command.words)  # the same under any port

        root = models_folder(environ)
        try:
            self.folder = ModelFolder(root, self.model, self.owner(settings))
            self._suitable_budget = self.folder.suitable_budget()
        except OSError as error:
            message = f"cannot use {root}: {error.strerror}; set XDG_CACHE_HOME to another folder"
            raise ConfigError(message) from None
        self._given_budget = _budget_if_given(settings, given)
        self.shares_budget = self._uses_own_folder(settings)

        saves_locally = settings.steer == "store" and not settings.redis
        self.claim: SlotClaim | None = None  # on its files in a folder of the user's own
        if saves_locally and settings.checkpoint_dir:
            self.claim = SlotClaim(settings.checkpoint_dir, self.folder.path)
        self._ram_folder: RamFolder | None = None
        if saves_locally and self._can_replace_prompt_cache(settings, launcher):
            self._ram_folder = RamFolder.make(environ)

        self._prepare(launcher, self._with_folder(settings), Keying.CAUTIOUS)
        self.settings = self._completed(settings)

    @property
    def command(self) -> Command:
        """Return the command for the engine's latest start, with Milepost's additions."""
        return self.launcher.command

    @property
    def budget(self) -> int:
        """Return the budget of all models together, or of the user's own folder."""
        return self._given_budget or self._suitable_budget

    @property
    def ram_path(self) -> Path | None:
        """Return the folder in RAM in which the engine saves, if Milepost owns its memory."""
        if not self._ram_folder:
            return None
        return self._ram_folder.path

    def owner(self, settings: Settings) -> Owner:
        """Return the owner that this run is, with the keys in these settings."""
        return Owner.of(settings, self.model, self._own_words)

    def read_settings(self) -> tuple[Settings, list[str]]:
        """Read the settings again, for a reload. Return them with any warnings."""
        settings, warnings, given = self._read(self._new_launcher())
        self._given_budget = _budget_if_given(settings, given)
        return self._completed(settings), warnings

    def prepare_again(self, settings: Settings, keying: Keying) -> None:
        """Make the command for another start, and any folder that was deleted since the last."""
        with suppress(OSError):  # the engine will say so, if it needs them
            self.folder.restore()
            if settings.checkpoint_dir:
                settings.checkpoint_dir.mkdir(mode=0o700, exist_ok=True)
        launcher = self._new_launcher()
        launcher.take_settings()
        self._prepare(launcher, settings, keying)

    def lacks_tenants_flags(self, settings: Settings) -> bool:
        """Tell whether a reload has added the first tenant, so the engine needs other flags."""
        has_first_tenant = bool(settings.tenants) and not self._prepared_for_tenants
        return self.launcher.saves_slots and has_first_tenant

    def own_budget(self, *, trim: bool) -> int:
        """Return this model's share of the budget. A default one grows when the disk is freed."""
        with suppress(OSError):
            self._suitable_budget = max(self._suitable_budget, self.folder.suitable_budget())
            if self.shares_budget:
                return self.folder.share_of(self.budget, trim=trim)
            if self.claim:
                return self.claim.share_of(self.budget, trim=trim)
        return self.budget

    def close(self) -> None:
        """Remove the temporary folders, and release the locks."""
        self._private_folder.remove()
        if self._ram_folder:
            self._ram_folder.close()
        if self.claim:
            self.claim.close()
        self.folder.close()

    def _uses_own_folder(self, settings: Settings) -> bool:
        """Tell whether the engine saves its slots in the model's folder, and not in the user's."""
        return self._launcher_type.saves_slots and settings.checkpoint_dir is None

    def _can_replace_prompt_cache(self, settings: Settings, launcher: Launcher) -> bool:
        """Tell whether the store can take over the memory of the engine's prompt cache.

        It must hold as much as that cache, in a folder of Milepost's own.
        """
        holds_enough = settings.prompt_cache > 0 and self.budget >= MAX_RAM_BYTES
        return holds_enough and self.shares_budget and launcher.can_lend_memory()

    def _new_launcher(self) -> Launcher:
        """Return a launcher for the command as it was typed."""
        command = Command(self._typed_words, self._arguments_start, self._variables)
        return self._launcher_type(command)

    def _read(self, launcher: Launcher) -> tuple[Settings, list[str], Collection[str]]:
        """Return the settings, any warnings, and the names of the fields that the user gave.

        Those of the engine's flags that become Milepost's are taken out of the launcher's command.
        """
        defaults: dict[str, object] = {"backend-wait": BACKEND_WAIT}
        if launcher.saves_slots:
            defaults["steer"] = "store"
        flags = {**launcher.take_settings(), **self._flags, "backend": self._url}
        if "port" not in flags:
            defaults["port"] = launcher.usual_port()
        settings, warnings, given = read_over_defaults(flags, self._environ, defaults)
        if settings.ram_dir:
            raise ConfigError("--ram-dir: it is for `milepost serve`; `run` makes its own folder")
        if "api-key" not in self._flags:  # which replaces all of the engine's
            settings = _with_users(settings, launcher.further_keys)
        return _with_origins(settings, launcher.allowed_origins()), warnings, given

    def _with_folder(self, settings: Settings) -> Settings:
        """Return the settings with the model's folder as --checkpoint-dir, if that is used."""
        if self._uses_own_folder(settings):
            return replace(settings, checkpoint_dir=self.folder.path)
        return settings

    def _completed(self, settings: Settings) -> Settings:
        """Return the settings with the engine as backend, and this model's share as budget."""
        budget = self.own_budget(trim=False)
        settings = self._with_folder(settings)
        return replace(settings, backends=(self.backend,), prompt_cache_budget=budget)

    def _prepare(self, launcher: Launcher, settings: Settings, keying: Keying) -> None:
        """Add Milepost's flags to a launcher's command, and make it the one for the next start."""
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
            seen=self.seen,
        )
        try:
            launcher.prepare(additions)
        except OSError as error:
            message = f"cannot make a temporary folder: {error.strerror}; set TMPDIR to another"
            raise ConfigError(message) from None
        self.launcher = launcher
        self._prepared_for_tenants = additions.has_tenants
        self.link.folder = self._private_folder.made
        self.link.slot_folder = additions.slot_folder
        self.link.why_no_saves = launcher.why_no_saves
        self.backend = self._backend_settings(launcher)

    def _backend_settings(self, launcher: Launcher) -> BackendSettings:
        """Return the settings by which the proxy reaches the engine that a launcher starts."""
        key = None
        if launcher.key_variable or launcher.keys:
            key = self.key
        command: tuple[str, ...] = ()
        if launcher.sees_all_flags:
            command = self._own_words
        return BackendSettings(
            self._url,
            name=self._engine.name,
            engine=self._engine.name,
            key=key,
            options=launcher.options(self._engine.options_type),
            command=command,
            link=self.link,
        )


def _with_users(settings: Settings, keys: Sequence[str]) -> Settings:
    """Return the settings with a user for each of the engine's further keys that has no holder."""
    taken = {holder.key for holder in settings.users} | {holder.key for holder in settings.tenants}
    if settings.admin_key in keys:
        raise ConfigError("--admin-key: it must differ from each of the engine's keys")
    users = [User(f"key-{place}", key) for place, key in enumerate(keys, 2) if key not in taken]
    return replace(settings, users=(*settings.users, *users))


def _with_origins(settings: Settings, origins: Sequence[str]) -> Settings:
    """Return the settings with the pages that the engine takes, and their hosts, as it has them."""
    hosts = [origin.partition("://")[2].partition(":")[0] for origin in origins]
    whole_names = [host for host in hosts if host and "*" not in host]
    return replace(
        settings,
        allowed_origins=(*settings.allowed_origins, *origins),
        allowed_hosts=(*settings.allowed_hosts, *whole_names),
    )


def _budget_if_given(settings: Settings, given: Collection[str]) -> int | None:
    """Return --prompt-cache-budget, or None if the user has left it to Milepost."""
    if "prompt_cache_budget" in given:
        return settings.prompt_cache_budget
    return None


def _recognise(words: Sequence[str], flags: Mapping[str, object]) -> _Recognised:
    """Find the engine in a command. A wrapper such as `nice` or `uv run` may come before it."""
    is_named = ENGINE.key in flags
    candidates = list(LAUNCHERS.values())
    if is_named:
        name = Source(flags, lambda option: option.flag, []).read(ENGINE)
        candidates = [LAUNCHERS[name]]
    for position in range(len(words)):
        for engine, launcher in candidates:
            if start := launcher.arguments_start(words, position):
                return _Recognised(engine, launcher, start)
    if is_named:  # the first word is then a script that starts it
        engine, launcher = candidates[0]
        return _Recognised(engine, launcher, arguments_start=1)
    raise ConfigError(
        f"{quoted(words[0])} is not llama-server, or another engine that Milepost starts "
        f"({', '.join(LAUNCHERS)}). If it starts one of them, "
        "name that with --engine; put any other server behind `milepost serve`"
    )


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as trial:
        _, port = trial.getsockname()
    return int(port)
