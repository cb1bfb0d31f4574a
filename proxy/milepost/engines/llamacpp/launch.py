"""The command line of `llama-server`, for `milepost run`."""

import configparser
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from milepost.config.errors import ConfigError
from milepost.config.kinds import TRUTH
from milepost.engines.launch import Flag, Launcher

MODEL = Flag(("-m", "--model"), "LLAMA_ARG_MODEL")
DOWNLOADS = (
    Flag(("-hf", "-hfr", "--hf-repo"), "LLAMA_ARG_HF_REPO"),
    Flag(("-hff", "--hf-file"), "LLAMA_ARG_HF_FILE"),
    Flag(("-mu", "--model-url"), "LLAMA_ARG_MODEL_URL"),
    Flag(("-dr", "--docker-repo"), "LLAMA_ARG_DOCKER_REPO"),
)
PRESETS = Flag(("--models-preset",), "LLAMA_ARG_MODELS_PRESET")
KEY_FILE = Flag(("--api-key-file",), "LLAMA_ARG_API_KEY_FILE")
PARALLEL = Flag(("-np", "--parallel"), "LLAMA_ARG_N_PARALLEL")
CHECKPOINTS = Flag(("-ctxcp", "--ctx-checkpoints", "--swa-checkpoints"), "LLAMA_ARG_CTX_CHECKPOINTS")

# A save writes a slot's whole list, which is 32 long by default. docs/run.md has what shorter lists cost.
FEWER_CHECKPOINTS = 16
DEFAULTS = {"cache-ram": "8192", "slot-prompt-similarity": "0.1"}  # of the options that are otherwise guessed


class LlamaLauncher(Launcher):
    """Leaves the slots and their pool as the user has them.

    `-np` would divide the context. With `--no-cache-idle-slots` a full pool drops idle slots without notice, and has
    no room for a restore.
    """

    program = re.compile(r"llama-server.*")
    public: ClassVar[Mapping[str, Flag]] = {
        "host": Flag(("--host",), "LLAMA_ARG_HOST"),
        "port": Flag(("--port",), "LLAMA_ARG_PORT"),
        "api-key": Flag(("--api-key",), "LLAMA_API_KEY"),
        "tls-cert": Flag(("--ssl-cert-file",), "LLAMA_ARG_SSL_CERT_FILE"),
        "tls-key": Flag(("--ssl-key-file",), "LLAMA_ARG_SSL_KEY_FILE"),
        "checkpoint-dir": Flag(("--slot-save-path",)),
    }
    refused = (Flag(("--api-prefix",), "LLAMA_ARG_API_PREFIX"), Flag(("--connect",), "LLAMA_ARG_CONNECT", switch=True))
    reported: ClassVar[Mapping[str, Flag]] = {
        "cache-ram": Flag(("-cram", "--cache-ram"), "LLAMA_ARG_CACHE_RAM"),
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
    key_variable = "LLAMA_API_KEY"
    saves_slots = True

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
        return str(Path(path).resolve()) if path else "router"

    def prepare(self, port: int, key: str, slot_folder: Path | None) -> None:
        super().prepare(port, key, slot_folder)
        if slot_folder is None:
            return
        self.command.add("--slot-save-path", str(slot_folder))
        if self._value(CHECKPOINTS) is None and not self._value(PRESETS):  # a flag would override a router's presets
            self.command.add("--ctx-checkpoints", str(FEWER_CHECKPOINTS))

    def _reported_value(self, key: str) -> str | None:
        if self._value(PRESETS):  # which may give each model other values
            return self._value(self.reported[key])
        if key == "kv-unified":
            if (self._value(PARALLEL) or "-1").startswith("-"):
                return "true"  # without a number of slots it ignores this flag
            return self._value(self.reported[key]) or "false"
        return self._value(self.reported[key]) or DEFAULTS.get(key)

    def _other_keys(self) -> list[str]:
        lines = []
        for name in self.command.take(KEY_FILE):
            try:
                lines += Path(name).read_text(errors="replace").splitlines()
            except OSError as error:
                raise ConfigError(f"--api-key-file: cannot read {name}: {error.strerror}") from None
        return [line for line in lines if not line.startswith("#")]

    def _downloads(self) -> list[str]:
        return [value for flag in DOWNLOADS if (value := self._value(flag))]

    def _value(self, flag: Flag) -> str | None:
        """Look for a flag wherever the engine does: its arguments, its environment and its config files."""
        if (value := self.command.value(flag)) is not None:
            return value
        if flag.negations and flag.variable.replace("_ARG_", "_ARG_NO_") in self.command.environ:
            return "false"
        for name in (flag.variable, *flag.names, *flag.negations):
            if (value := self._config.get(name.lstrip("-").lower())) is not None:
                return str(not TRUTH.get(value, True)) if name in flag.negations else value
        return None

    @cached_property
    def _config(self) -> dict[str, str]:
        environ = self.command.environ
        found: dict[str, str] = {}
        home = Path(environ.get("XDG_CONFIG_HOME") or Path(environ.get("HOME", "/"), ".config"))
        for folder in (Path("/etc"), home):
            parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=";#")
            with suppress(OSError, ValueError, configparser.Error):
                parser.read_string("[default]\n" + (folder / "llama.cpp" / "config.ini").read_text())
                for section in filter(parser.has_section, ("*", "default")):
                    found |= dict(parser[section])
        return found
