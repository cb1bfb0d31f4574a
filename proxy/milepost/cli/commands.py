"""Pick the command, and turn a mistake into one line and status 2.

This module imports as little as it can, since `milepost run` must open its port at once.
"""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib.metadata import version

from milepost.cli.early_listener import EarlyListener
from milepost.config.errors import ConfigError, nearest, quoted
from milepost.logs import escape

# Each is a module of this package, imported only when called, whose `run` returns the status.
COMMANDS = {
    "run": "start your inference server, and serve in its place",
    "serve": "run the proxy in front of your inference servers",
    "demo": "compare Milepost with round robin on simulated engines; needs no GPU",
    "doctor": "check the settings and backends, and name the engine flags that would help",
    "status": "show a running proxy's backends, chains, misses and findings",
    "cache": "list or delete the conversations that are saved on this machine",
    "simulate": "replay a trace on simulated fleets, to choose a size, a policy and a budget",
}

HELP = """\
usage: milepost COMMAND [FLAG ...]

Sends each LLM request to the server that has already read the most of it.

commands:
{commands}

options:
  -h, --help  show this help; after a command, show its flags
  --version   show the version

examples:
  milepost run -- llama-server -m model.gguf
  milepost demo
  milepost serve --backend 127.0.0.1:8080 --backend 127.0.0.1:8081"""

WINDOWS = (
    "Milepost runs on Linux and macOS. On Windows, install it and your engine in WSL: "
    "https://learn.microsoft.com/windows/wsl/install"
)

MISTAKE_STATUS = 2
INTERRUPTED_STATUS = 130  # as a shell reports SIGINT
BROKEN_PIPE_STATUS = 141  # and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run `milepost` with these arguments, or else the process's own. Return the exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
    try:
        status = _dispatch(*arguments)
        sys.stdout.flush()
        return status
    except ConfigError as mistake:
        print(f"milepost: {escape(str(mistake))}", file=sys.stderr)
        return MISTAKE_STATUS
    except KeyboardInterrupt:
        return INTERRUPTED_STATUS
    except BrokenPipeError:  # as under `| head`
        # Point stdout elsewhere, or the flush at exit complains.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE_STATUS


def _dispatch(word: str = "--help", *rest: str) -> int:
    """Run the command that the first word names, and return its status."""
    if word in COMMANDS and sys.platform == "win32":
        raise ConfigError(WINDOWS)
    if word == "run":
        with closing(EarlyListener(rest)) as listener:
            from milepost.cli.run import run  # only now that the port is open

            return run(rest, listener)
    if word in COMMANDS:
        status: int = importlib.import_module(f"milepost.cli.{word}").run(rest)
        return status
    if word == "help" and rest:
        return _dispatch(rest[0], "--help")
    if word in ("-h", "--help", "help"):
        lines = [f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items()]
        print(HELP.format(commands="\n".join(lines)))
        return 0
    if word == "--version":
        print(f"milepost {version('milepost')}")
        return 0
    raise _unknown_command(word)


def _unknown_command(word: str) -> ConfigError:
    """Return the error for a first word that is no command, with a guess at what was meant."""
    if not word.startswith("-"):
        guess = nearest(word, COMMANDS)
        return ConfigError(f"unknown command {quoted(word)}; did you mean {guess}?")
    flag, _, _ = word.partition("=")
    guess = nearest(flag, ("--help", "--version"), cutoff=0.7) or "`milepost serve` with that flag"
    return ConfigError(f"{quoted(flag)} is not a command; did you mean {guess}?")
