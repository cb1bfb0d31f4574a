"""The command line of `llama-server`, for `milepost run`."""

import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import webencodings

from milepost.config.errors import ConfigError
from milepost.config.kinds import TRUTH
from milepost.config.pipes import rereadable
from milepost.engines.launch import Additions, Flag, Keying, Launcher
from milepost.engines.llamacpp import config_ini, flags

# A save writes a slot's whole list of checkpoints, which is 32 long by default. docs/run.md has
# what shorter lists cost. `--checkpoint-min-step` is left alone: a shorter step costs a long
# conversation all its early checkpoints.
FEWER_CHECKPOINTS = 16
TIERED_CHECKPOINTS = 8  # the tiers keep those of earlier saves
ROUTER = "router"  # in place of a model's name
WINDOW_KEY = b".attention.sliding_window"
GGUF_HEAD_BYTES = 1024**2  # a model's own keys come before its vocabulary
HELP_TIMEOUT = 10.0  # seconds


class LlamaLauncher(Launcher):
    """Reads and changes a `llama-server` command, but leaves its slots and their pool as they are.

    Adding `-np` would divide the context. Idle slots stay in a shared pool only beside the tiers,
    where Milepost makes room in it. Otherwise a full pool would drop them without notice, and have
    no room for a restore.
    """

    program = re.compile(r"llama-server.*")
    compiled = True
    public: ClassVar[Mapping[str, Flag]] = {
        "host": flags.HOST,
        "port": flags.PORT,
        "tls-cert": flags.CERTIFICATE,
        "tls-key": flags.CERTIFICATE_KEY,
        "checkpoint-dir": flags.SLOT_SAVE_PATH,
    }
    refused = (flags.API_PREFIX, flags.CONNECT)
    reported: ClassVar[Mapping[str, Flag]] = flags.OPTIONS
    key_variable = flags.KEY.variable
    guarded_paths = ("/props", "/v1/models")
    early_path = "/models/sse"
    saves_slots = True

    # `prepare` has turned the prompt cache off: for the RAM tier, or since tenants would share it.
    _cache_turned_off = False

    def take_settings(self) -> dict[str, object]:
        """Take the flags that say how clients reach the engine, which must name one address."""
        taken = super().take_settings()
        host = str(taken.get("host", ""))
        if "," in host or host.endswith(".sock"):
            raise ConfigError(
                "Milepost listens on one TCP address; give the engine's --host only one"
            )
        return taken

    def model(self) -> str:
        """Name the model by where it is downloaded from, or by its file. A router has neither."""
        downloads = [value for value in map(self._value, flags.DOWNLOADS) if value]
        if downloads:
            return " ".join(downloads)
        if path := self._value(flags.MODEL):
            return str(Path(path).resolve())
        return ROUTER

    def prepare(self, additions: Additions) -> None:
        """Add the private address and key, the slots' folder, and the flags that help the store."""
        super().prepare(additions)
        if self._value(flags.CERTIFICATE):
            # It is in config.ini, and has become Milepost's. An empty flag overrides it.
            self.command.add(*flags.CERTIFICATE.names, "", *flags.CERTIFICATE_KEY.names, "")
        if additions.saves or additions.has_tenants:  # without a folder, the engine erases no slot
            self.command.add("--slot-save-path", str(additions.slot_folder))

        # A flag would override the number of checkpoints in any preset.
        may_set_checkpoints = not self._has_presets() and not self._is_set(flags.CHECKPOINTS)
        if additions.saves and may_set_checkpoints:
            count = FEWER_CHECKPOINTS
            if additions.owns_memory:
                count = TIERED_CHECKPOINTS
            self.command.add("--ctx-checkpoints", str(count))

        wants_cache_off = additions.owns_memory or additions.has_tenants
        if wants_cache_off and not self._is_set(flags.CACHE_RAM):
            self.command.add("--cache-ram", "0")
            self._cache_turned_off = True

        if additions.saves:
            self._limit_batch_for_window()

    def _limit_batch_for_window(self) -> None:
        """Have a sliding-window model prefill one physical batch at a time.

        When llama.cpp plans a batch of several, it can drop window cells that the first still
        needs, and then gives a wrong answer. That happens after it has resumed from a checkpoint,
        which a restored slot has to do more often than one that it filled itself.
        """
        batch = flags.OPTIONS["batch-size"]
        if self._is_set(batch) or not _has_sliding_window(self._value(flags.MODEL)):
            return
        physical = self._value(flags.OPTIONS["ubatch-size"]) or str(flags.DEFAULT_UBATCH)
        self.command.add(batch.names[-1], physical)

    def can_lend_memory(self) -> bool:
        """Tell whether slot files in RAM may take the place of the engine's prompt cache.

        Not if the user has set that cache, or a script or a preset may have. Nor on an older
        build, whose files serve less than its cache does.
        """
        if not self.sees_all_flags or self._has_presets() or self._is_set(flags.CACHE_RAM):
            return False
        return self._saves_checkpoints()

    def rules_out_other_keys(self, running: Self) -> bool:
        """Tell whether every key and key file of the running process is one that Milepost gave."""
        given = {*running._all_values(flags.KEY), *running._all_values(flags.KEY_FILE)}
        return given <= {"", *self.keys}

    def leaves_children_open(self, running: Self) -> bool:
        """Tell whether a router's models lack the private key, which only a variable passes on."""
        return running.model() == ROUTER and flags.KEY.variable not in self.command.environ

    def overridden_flag(self, running: Self | None) -> str | None:
        """Name a flag that a script has set, or `--cache-ram` unless it is seen to be still 0."""
        seen = running
        if running is None and self.sees_all_flags:
            seen = self
        if self._cache_turned_off and (seen is None or seen._value(flags.CACHE_RAM) != "0"):
            return flags.CACHE_RAM.names[-1]
        return super().overridden_flag(running)

    def _saves_checkpoints(self) -> bool:
        """Tell whether the build's files hold checkpoints, by a flag that came with them."""
        with suppress(OSError, subprocess.SubprocessError):
            shown = subprocess.run(
                [*self.command.program, "--help"],
                env=self.command.environ,
                capture_output=True,
                timeout=HELP_TIMEOUT,
                input=b"",
            )
            return flags.CHECKPOINT_STEP.names[-1].encode() in shown.stdout
        return False

    def _reported_value(self, key: str) -> str | None:
        """Return the value that an option's flag will have, or None if that cannot be known."""
        value = self._value(self.reported[key])
        if key == "cache-ram" and self._cache_turned_off:
            return value  # `overridden_flag` holds a script to it
        if not self.sees_all_flags:
            return None
        if self._has_presets():
            return value  # no default holds, since a preset may give each model another value
        if key == "kv-unified":
            if flags.has_automatic_slots(self._value(flags.PARALLEL)):
                return "true"
            return value or "false"
        if value:
            return value
        if key in flags.DEFAULTS:
            return str(flags.DEFAULTS[key])
        return None

    def _take_keys(self) -> list[str]:
        """Remove the keys of every source and return them, since the engine accepts them all."""
        keys: list[str] = []
        for listed in self._all_values(flags.KEY):
            keys += [key for key in listed.split(",") if key]
        for name in self._all_values(flags.KEY_FILE):
            keys += _keys_in_file(name)
        self.command.take(flags.KEY)
        self.command.take(flags.KEY_FILE)
        return keys

    def _give_key(self, additions: Additions) -> None:
        """Give the private key in the variable, which a router's models inherit, or in a file.

        The file is for where the variable could hide the only key that there is: a script may have
        one of its own to fall back on, as in `${LLAMA_API_KEY:-secret}`.
        """
        behind_script = not self.sees_all_flags or any(map(self._is_script, self.command.program))
        could_hide_key = behind_script and not additions.guarded
        if could_hide_key:
            path = additions.folder.file("key")
            path.write_text(additions.key)
            self.command.add(*flags.KEY_FILE.names, str(path))
            self.keys.append(str(path))
        if not could_hide_key or additions.keying is Keying.FULL:
            super()._give_key(additions)

    def _has_presets(self) -> bool:
        return bool(self._value(flags.PRESETS))

    def _is_set(self, flag: Flag) -> bool:
        return self._value(flag) is not None

    def _value(self, flag: Flag) -> str | None:
        """Look for a flag wherever the engine does: its arguments, variables and config files."""
        value = self.command.value(flag)
        if value is not None:
            return value
        negated_variable = flag.variable.replace("_ARG_", "_ARG_NO_")
        if flag.negations and negated_variable in self.command.environ:
            return "false"
        if configured := self._values_in_config(flag):
            return configured[-1]
        return None

    def _all_values(self, flag: Flag) -> list[str]:
        return self._values_in_config(flag) + self.command.values(flag)

    def _values_in_config(self, flag: Flag) -> list[str]:
        """List the values that config.ini gives a flag, under any of its names."""
        names = {name.lstrip("-") for name in (flag.variable, *flag.names)}
        negations = {name.lstrip("-") for name in flag.negations}
        values = []
        for name, value in self._config:
            if name in names:
                values.append(value)
            elif name in negations:
                values.append(str(not TRUTH.get(value, True)))
        return values

    @cached_property
    def _config(self) -> list[tuple[str, str]]:
        return config_ini.read_entries(self.command.environ)


def _has_sliding_window(model: str | None) -> bool:
    """Tell whether a GGUF file declares a sliding window. A pipe is left for the engine to read."""
    with suppress(OSError):
        if model and Path(model).is_file():
            with Path(model).open("rb") as file:
                return WINDOW_KEY in file.read(GGUF_HEAD_BYTES)
    return False


def _keys_in_file(name: str) -> list[str]:
    """Read a key file as its author meant it, in whatever encoding their editor saved it.

    An empty one raises ConfigError, because with it the engine would serve anyone.
    """
    try:
        text, _ = webencodings.decode(rereadable(Path(name)).read_bytes(), "utf-8")
    except OSError as error:
        raise ConfigError(f"--api-key-file: cannot read {name}: {error.strerror}") from None
    lines = [line.strip() for line in text.splitlines()]
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise ConfigError(
            f"--api-key-file: {name} holds no key; "
            "put one in it, or leave the flag out to serve anyone"
        )
    return keys
