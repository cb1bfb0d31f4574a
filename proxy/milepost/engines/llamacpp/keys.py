"""Take the clients' keys out of a `llama-server` command, so that Milepost can demand them."""

from pathlib import Path

import webencodings

from milepost.config.errors import ConfigError
from milepost.config.pipes import rereadable
from milepost.engines.llamacpp import flags
from milepost.engines.llamacpp.sources import FlagSources


def take_keys(sources: FlagSources) -> list[str]:
    """Remove the keys of every source and return them, since the engine accepts them all."""
    keys: list[str] = []
    for listed in sources.all_values(flags.KEY):
        keys += [key for key in listed.split(",") if key]
    for name in sources.all_values(flags.KEY_FILE):
        keys += _keys_in_file(name)
    sources.command.take(flags.KEY)
    sources.command.take(flags.KEY_FILE)
    return keys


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
