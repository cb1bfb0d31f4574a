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
from milepost.engines.llamacpp import config_ini

MODEL = Flag(("-m", "--model"), "LLAMA_ARG_MODEL")
DOWNLOADS = (
    Flag(("-hf", "-hfr", "--hf-repo"), "LLAMA_ARG_HF_REPO"),
    Flag(("-hff", "--hf-file"), "LLAMA_ARG_HF_FILE"),
    Flag(("-mu", "--model-url"), "LLAMA_ARG_MODEL_URL"),
    Flag(("-dr", "--docker-repo"), "LLAMA_ARG_DOCKER_REPO"),
)
PRESETS = Flag(("--models-preset",), "LLAMA_ARG_MODELS_PRESET")
KEY = Flag(("--api-key",), "LLAMA_API_KEY")
KEY_FILE = Flag(("--api-key-file",), "LLAMA_ARG_API_KEY_FILE")
CERTIFICATE = Flag(("--ssl-cert-file",), "LLAMA_ARG_SSL_CERT_FILE")
CERTIFICATE_KEY = Flag(("--ssl-key-file",), "LLAMA_ARG_SSL_KEY_FILE")
CACHE_RAM = Flag(("-cram", "--cache-ram"), "LLAMA_ARG_CACHE_RAM")
PARALLEL = Flag(("-np", "--parallel"), "LLAMA_ARG_N_PARALLEL")
CHECKPOINTS = Flag(("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints"), "LLAMA_ARG_CTX_CHECKPOINTS")

# A save writes a slot's whole list, which is 32 long by default. docs/run.md has what shorter lists cost.
# `--checkpoint-min-step` is left alone: a shorter one costs a long conversation all its early checkpoints.
FEWER_CHECKPOINTS = 16
TIERED_CHECKPOINTS = 8  # the tiers keep those of earlier saves
ROUTER = "router"  # in place of a model's name
NEWER_FLAG = b"--checkpoint-min-step"  # the builds that save checkpoints have it
HELP_TIMEOUT = 10.0  # seconds
DEFAULTS = {"cache-ram": "8192", "slot-prompt-similarity": "0.1"}  # of the options that are otherwise guessed


class LlamaLauncher(Launcher):
    """Leaves the slots and their pool as the user has them.

    `-np` would divide the context. Idle slots stay in a shared pool only beside the tiers, where Milepost makes room
    in it. Otherwise a full pool would drop them without notice, and have no room for a restore.
    """

    program = re.compile(r"llama-server.*")
    compiled = True
    public: ClassVar[Mapping[str, Flag]] = {
        "host": Flag(("--host",), "LLAMA_ARG_HOST"),
        "port": Flag(("--port",), "LLAMA_ARG_PORT"),
        "tls-cert": CERTIFICATE,
        "tls-key": CERTIFICATE_KEY,
        "checkpoint-dir": Flag(("--slot-save-path",), "LLAMA_ARG_SLOT_SAVE_PATH"),
    }
    refused = (Flag(("--api-prefix",), "LLAMA_ARG_API_PREFIX"), Flag(("--connect",), "LLAMA_ARG_CONNECT", switch=True))
    reported: ClassVar[Mapping[str, Flag]] = {
        "cache-ram": CACHE_RAM,
        "kv-unified": Flag(
            ("-kvu", "--kv-unified"), "LLAMA_ARG_KV_UNIFIED", switch=True, negations=("-no-kvu", "--no-kv-unified")
        ),
        "cache-idle-slots": Flag(
            ("--cache-idle-slots",), "LLAMA_ARG_CACHE_IDLE_SLOTS", switch=True, negations=("--no-cache-idle-slots",)
        ),
        "ctx-checkpoints": CHECKPOINTS,
        "checkpoint-min-step": Flag(("-cms", "--checkpoint-min-step"), "LLAMA_ARG_CHECKPOINT_MIN_SPACING_NT"),
        "checkpoint-every-n-tokens": Flag(("-cpent", "--checkpoint-every-n-tokens")),
        "batch-size": Flag(("-b", "--batch-size"), "LLAMA_ARG_BATCH"),
        "ubatch-size": Flag(("-ub", "--ubatch-size"), "LLAMA_ARG_UBATCH"),
        "slot-prompt-similarity": Flag(("-sps", "--slot-prompt-similarity")),
    }
    key_variable = KEY.variable
    guarded_paths = ("/props", "/v1/models")
    early_path = "/models/sse"
    saves_slots = True

    _cache_turned_off = False  # by `prepare`: for the RAM tier, or since that cache would serve every tenant

    def take_settings(self) -> dict[str, object]:
        taken = super().take_settings()
        host = str(taken.get("host", ""))
        if "," in host or host.endswith(".sock"):
            raise ConfigError("Milepost listens on one TCP address; give the engine's --host only one")
        return taken

    def model(self) -> str:
        if downloads := self._downloads():
            return " ".join(downloads)
        path = self._value(MODEL)
        return str(Path(path).resolve()) if path else ROUTER

    def prepare(self, additions: Additions) -> None:
        super().prepare(additions)
        if self._value(CERTIFICATE):  # it is in config.ini, and has become Milepost's
            self.command.add(*CERTIFICATE.names, "", *CERTIFICATE_KEY.names, "")
        if additions.saves or additions.has_tenants:  # without a folder, the engine erases no slot
            self.command.add("--slot-save-path", str(additions.slot_folder))
        has_presets = bool(self._value(PRESETS))  # a flag would override them
        if additions.saves and self._value(CHECKPOINTS) is None and not has_presets:
            count = TIERED_CHECKPOINTS if additions.owns_memory else FEWER_CHECKPOINTS
            self.command.add("--ctx-checkpoints", str(count))
        if (additions.owns_memory or additions.has_tenants) and self._value(CACHE_RAM) is None:
            self.command.add("--cache-ram", "0")
            self._cache_turned_off = True

    def can_lend_memory(self) -> bool:
        """A script or a preset may set the cache itself, and an older build's files serve less than its cache does."""
        if not self.sees_all_flags or self._value(PRESETS) or self._value(CACHE_RAM) is not None:
            return False
        with suppress(OSError, subprocess.SubprocessError):
            words, environ = [*self.command.program, "--help"], self.command.environ
            shown = subprocess.run(words, env=environ, capture_output=True, timeout=HELP_TIMEOUT, input=b"").stdout
            return NEWER_FLAG in shown
        return False

    def rules_out_other_keys(self, running: Self) -> bool:
        return {*running._all_values(KEY), *running._all_values(KEY_FILE)} <= {"", *self.keys}

    def leaves_children_open(self, running: Self) -> bool:
        return running.model() == ROUTER and KEY.variable not in self.command.environ

    def overridden_flag(self, running: Self | None) -> str | None:
        seen = running
        if running is None and self.sees_all_flags:
            seen = self
        if self._cache_turned_off and (seen is None or seen._value(CACHE_RAM) != "0"):
            return CACHE_RAM.names[-1]
        return super().overridden_flag(running)

    def _reported_value(self, key: str) -> str | None:
        value = self._value(self.reported[key])
        if key == "cache-ram" and self._cache_turned_off:
            return value  # `overridden_flag` holds a script to it
        if not self.sees_all_flags:
            return None
        if self._value(PRESETS):  # which may give each model other values
            return value
        if key == "kv-unified":
            if (self._value(PARALLEL) or "-1").startswith("-"):
                return "true"  # without a number of slots it ignores this flag
            return value or "false"
        return value or DEFAULTS.get(key)

    def _take_keys(self) -> list[str]:
        """Return the keys of every source, since the engine adds them together."""
        keys = [key for listed in self._all_values(KEY) for key in listed.split(",") if key]
        for name in self._all_values(KEY_FILE):
            keys += _keys_in_file(name)
        self.command.take(KEY)
        self.command.take(KEY_FILE)
        return keys

    def _give_key(self, additions: Additions) -> None:
        """Use the variable, which a router's models inherit, unless it could hide the only key that there is.

        A script may have a key of its own to fall back on, as in `${LLAMA_API_KEY:-secret}`.
        """
        behind_script = not self.sees_all_flags or any(map(self._is_script, self.command.program))
        could_hide_key = behind_script and not additions.guarded
        if could_hide_key:
            path = additions.folder.file("key")
            path.write_text(additions.key)
            self.command.add(*KEY_FILE.names, str(path))
            self.keys.append(str(path))
        if not could_hide_key or additions.keying is Keying.FULL:
            super()._give_key(additions)

    def _downloads(self) -> list[str]:
        return [value for flag in DOWNLOADS if (value := self._value(flag))]

    def _value(self, flag: Flag) -> str | None:
        """Look for a flag wherever the engine does: its arguments, its environment and its config files."""
        if (value := self.command.value(flag)) is not None:
            return value
        if flag.negations and flag.variable.replace("_ARG_", "_ARG_NO_") in self.command.environ:
            return "false"
        return next(reversed(self._configured(flag)), None)

    def _all_values(self, flag: Flag) -> list[str]:
        return self._configured(flag) + self.command.values(flag)

    def _configured(self, flag: Flag) -> list[str]:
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


def _keys_in_file(name: str) -> list[str]:
    """Read a key file as its author meant it, whichever editor saved it. The engine would open up for an empty one."""
    try:
        text, _ = webencodings.decode(rereadable(Path(name)).read_bytes(), "utf-8")
    except OSError as error:
        raise ConfigError(f"--api-key-file: cannot read {name}: {error.strerror}") from None
    lines = [line.strip() for line in text.splitlines()]
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise ConfigError(f"--api-key-file: {name} holds no key; put one in it, or leave the flag out to serve anyone")
    return keys
