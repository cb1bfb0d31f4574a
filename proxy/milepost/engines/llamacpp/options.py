"""The settings of a llama.cpp backend, which repeat flags that the server does not report."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, FRACTION, integer
from milepost.config.option import setting
from milepost.engines.launch import Command
from milepost.engines.llamacpp.flags import DEFAULT_BATCH, DEFAULT_UBATCH
from milepost.engines.llamacpp.launch import LlamaLauncher


# The settings page shows this docstring as it stands, so it is not wrapped.
@dataclass(frozen=True, slots=True)
class LlamaOptions:
    """Each has the name of a `llama-server` flag. The server does not report these, so repeat any that you set."""  # noqa: E501, RUF100

    cache_ram: int | None = setting(
        None,
        integer(-1),
        "The prompt cache in MiB; `0` is off and `-1` unlimited.",
        unset="unknown",
    )
    kv_unified: bool | None = setting(
        None,
        BOOLEAN,
        "Whether the slots share one KV pool, as they do unless `-np` is given.",
        unset="unknown",
    )
    cache_idle_slots: bool = setting(
        True, BOOLEAN, "Whether idle slots go to the prompt cache when a task starts."
    )
    ctx_checkpoints: int = setting(32, integer(0), "Checkpoints a slot.")
    checkpoint_min_step: int = setting(
        8192, integer(0), "The spacing of checkpoints at user messages."
    )
    checkpoint_every_n_tokens: int = setting(
        8192, integer(-1), "A flag of older builds. It is accepted, and ignored."
    )
    batch_size: int = setting(DEFAULT_BATCH, integer(1), "The logical batch.")
    ubatch_size: int = setting(
        DEFAULT_UBATCH,
        integer(1),
        "The physical batch, which places the checkpoints near a prompt's end.",
    )
    swa_full: bool = setting(
        False, BOOLEAN, "Whether a sliding-window model keeps every token, which its files do not."
    )
    slot_prompt_similarity: float | None = setting(
        None,
        FRACTION,
        "The share of a prompt that must match for a slot to be reused.",
        unset="unknown",
    )


def options_of_command(words: Sequence[str], environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the `LlamaOptions` that a command sets, or none if it cannot be read. It blocks."""
    with suppress(ConfigError, OSError):
        launcher = LlamaLauncher(Command(words, 1, environ))
        launcher.sees_all_flags = True
        return launcher.options(LlamaOptions)
    return {}
