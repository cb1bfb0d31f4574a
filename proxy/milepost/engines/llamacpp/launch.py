"""Change the command line of `llama-server`, for `milepost run`. `sources` reads it."""

import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

from milepost.config.engine_link import PublicFace
from milepost.config.errors import ConfigError
from milepost.engines.launch import Additions, Command, Flag, Keying, Launcher
from milepost.engines.llamacpp import flags, window
from milepost.engines.llamacpp.keys import take_keys
from milepost.engines.llamacpp.sources import ROUTER, FlagSources

# A save writes a slot's whole list of checkpoints, which is 32 long by default. docs/run.md has
# what shorter lists cost. `--checkpoint-min-step` is left alone: a shorter step costs a long
# conversation all its early checkpoints.
FEWER_CHECKPOINTS = 16
TIERED_CHECKPOINTS = 8  # the tiers keep those of earlier saves
HELP_TIMEOUT = 30.0  # seconds
HELP_PORT = re.compile(r"^--port\b.*\(default: (\d+)\)", re.MULTILINE)
SERVER = "llama-server"
# The program that has all of llama.cpp's tools in one, and its names for the server.
APP = "llama"
APP_COMMANDS = ("serve", "server")
# On Google's Vertex AI, this variable takes the place of `--port`.
VERTEX_PORT = "AIP_HTTP_PORT"
VERTEX_DEFAULT_PORT = "8080"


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
    refused = (flags.CONNECT,)
    reported: ClassVar[Mapping[str, Flag]] = flags.OPTIONS
    key_variable = flags.KEY.variable
    guarded_paths = ("/props", "/v1/models")
    early_path = "/models/sse"
    saves_slots = True
    default_port = 9931  # for a script, where the engine itself cannot be asked
    origins_flag = flags.CORS_ORIGINS

    # `prepare` has turned the prompt cache off: for the RAM tier, or since tenants would share it.
    _cache_turned_off = False

    # A script has yet to show whether its model needs a smaller batch.
    _batch_is_undecided = False

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self._sources = FlagSources(command)

    @classmethod
    def arguments_start(cls, words: Sequence[str], position: int) -> int | None:
        """Return where the arguments start, after `llama-server` or after `llama serve`."""
        if _is_app(words[position : position + 2]):
            return position + 2
        return super().arguments_start(words, position)

    @cached_property
    def sees_all_flags(self) -> bool:
        """Tell whether the arguments go to the engine itself. A script may add its own."""
        last_words = self.command.program[-2:]
        if _is_app(last_words):
            return not self._is_script(last_words[0])
        return super().sees_all_flags

    def public_face(self) -> PublicFace:
        """Return the command's prefix, and whether it opens slot files and tools to clients."""
        return PublicFace(
            api_prefix=(self._value(flags.API_PREFIX) or "").rstrip("/"),
            has_slot_folder=bool(self._value(flags.SLOT_SAVE_PATH)),
            opens_tools=self._sources.is_on(flags.OPEN_TOOLS),
        )

    def usual_port(self) -> int:
        """Return the default port that the engine's own `--help` names."""
        if named := HELP_PORT.search(self._help):
            return int(named[1])
        return self.default_port

    def take_settings(self) -> dict[str, object]:
        """Take the flags that say how clients reach the engine, which must name one address."""
        port = self._sources.in_force(flags.PORT)
        if self._takes_vertex_port:
            port = self.command.environ.get(VERTEX_PORT) or VERTEX_DEFAULT_PORT
        taken = super().take_settings()
        if port:
            taken["port"] = port
        self.command.take(flags.API_PREFIX)
        host = str(taken.get("host", ""))
        if "," in host or host.endswith(".sock"):
            raise ConfigError(
                "Milepost listens on one TCP address; give the engine's --host only one"
            )
        return taken

    def model(self) -> str:
        """Name the model by where it is downloaded from, or by its file. A router has neither."""
        return self._sources.model()

    def prepare(self, additions: Additions) -> None:
        """Add the private address and key, the slots' folder, and the flags that help the store."""
        super().prepare(additions)
        if self._takes_vertex_port:
            self.command.add_variable(VERTEX_PORT, str(additions.port))
        if self._value(flags.CERTIFICATE):
            # It is in config.ini, and has become Milepost's. An empty flag overrides it.
            self.command.add(*flags.CERTIFICATE.names, "", *flags.CERTIFICATE_KEY.names, "")
        if self._value(flags.API_PREFIX):  # likewise
            self.command.add(*flags.API_PREFIX.names, "")
        if additions.saves or additions.has_tenants:  # without a folder, the engine erases no slot
            self.command.add("--slot-save-path", str(additions.slot_folder))

        # A flag would override the number of checkpoints in any preset.
        sources = self._sources
        may_set_checkpoints = not sources.has_presets and not sources.is_set(flags.CHECKPOINTS)
        if additions.saves and may_set_checkpoints and not self._may_be_left_unsaved():
            count = FEWER_CHECKPOINTS
            if additions.owns_memory:
                count = TIERED_CHECKPOINTS
            self.command.add("--ctx-checkpoints", str(count))

        wants_cache_off = additions.owns_memory or additions.has_tenants
        if wants_cache_off and not self._sources.is_set(flags.CACHE_RAM):
            self.command.add("--cache-ram", "0")
            self._cache_turned_off = True

        self._limit_batch(additions.seen)

    def _limit_batch(self, seen: Launcher | None) -> None:
        """Have a model that may have a sliding window prefill one physical batch at a time.

        Otherwise it can answer wrongly, with or without the store; see `window`.
        """
        whole_command = self
        if isinstance(seen, LlamaLauncher):
            whole_command = seen
        elif not self.sees_all_flags and not self._sources.is_set(flags.MODEL):
            self._batch_is_undecided = True
            return
        size = whole_command._safe_batch()
        if (
            size and whole_command._sources.has_presets
        ):  # a flag would override a preset's own batch
            self.command.add_variable(flags.BATCH.variable, size)
        elif size:
            self.command.add(flags.BATCH.names[-1], size)

    def calls_for_more_flags(self, running: Self) -> str | None:
        """Say so if a script turns out to start a model that needs a smaller batch."""
        if self._batch_is_undecided and running._safe_batch():
            return "with a smaller batch, since its model may have a sliding window"
        return None

    def _safe_batch(self) -> str | None:
        return window.safe_batch(self._sources, self.working_folder)

    def _may_be_left_unsaved(self) -> bool:
        """Tell whether the store may refuse a model for its window. Its own caches must stay."""
        if not self.sees_all_flags and not self._sources.is_set(flags.MODEL):
            return False  # a script hides the model, and keeps its prompt cache anyway
        return window.stays_unsound(self._sources, self.working_folder)

    def can_lend_memory(self) -> bool:
        """Tell whether slot files in RAM may take the place of the engine's prompt cache.

        Not if the user has set that cache, or a script or a preset may have. Nor on an older
        build, whose files serve less than its cache does.
        """
        sources = self._sources
        if not self.sees_all_flags or sources.has_presets or sources.is_set(flags.CACHE_RAM):
            return False
        if self._may_be_left_unsaved():
            return False
        return flags.CHECKPOINT_STEP.names[-1] in self._help  # it came with files' checkpoints

    def rules_out_other_keys(self, running: Self) -> bool:
        """Tell whether every key and key file of the running process is one that Milepost gave."""
        sources = running._sources
        given = {*sources.all_values(flags.KEY), *sources.all_values(flags.KEY_FILE)}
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
        if running and running._value(flags.API_PREFIX):
            return flags.API_PREFIX.names[-1]
        return super().overridden_flag(running)

    @property
    def _takes_vertex_port(self) -> bool:
        return self.command.environ.get("AIP_MODE") == "PREDICTION"

    @cached_property
    def _help(self) -> str:
        """Return the engine's `--help`, or an empty string.

        A start script is not run for that. It most likely starts the llama-server on the PATH.
        """
        program = self.command.program
        if not self.sees_all_flags:
            if self._is_script(SERVER):
                return ""
            program = [SERVER]
        with suppress(OSError, subprocess.SubprocessError):
            shown = subprocess.run(
                [*program, "--help"],
                env=self.command.environ,
                capture_output=True,
                timeout=HELP_TIMEOUT,
                input=b"",
            )
            return shown.stdout.decode(errors="replace")
        return ""

    def _reported_value(self, key: str) -> str | None:
        """Return the value that an option's flag will have, or None if that cannot be known."""
        value = self._value(self.reported[key])
        if key == "cache-ram" and self._cache_turned_off:
            return value  # `overridden_flag` holds a script to it
        if not self.sees_all_flags:
            return None
        if self._sources.has_presets or self._sources.shorthand:
            return value  # no default holds, since either may give the model another value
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
        return take_keys(self._sources)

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

    def _value(self, flag: Flag) -> str | None:
        return self._sources.value(flag)


def _is_app(words: Sequence[str]) -> bool:
    """Tell whether two words are `llama serve`."""
    return len(words) == 2 and Path(words[0]).name == APP and words[1] in APP_COMMANDS
