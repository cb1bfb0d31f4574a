"""Pick the command, and turn a mistake into one line and status 2."""

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from importlib.metadata import version

from milepost.cli.early_listener import EarlyListener
from milepost.config.errors import ConfigError, nearest, quoted
from milepost.logs import escape

# Each is a module of this package with a function `run` that returns the status, imported only when called.
COMMANDS = {
    "run": "start llama-server, vLLM or mlx-lm, and serve in its place",
    "serve": "run the proxy in front of your inference servers",
    "demo": "compare Milepost with round robin on simulated engines; needs no GPU",
    "doctor": "check the settings and backends, and name the engine flags that would help",
    "status": "show a running proxy's backends, chains, misses and findings",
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


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        status = _dispatch(*(sys.argv[1:] if arguments is None else arguments))
        sys.stdout.flush()
        return status
    except ConfigError as mistake:
        print(f"milepost: {escape(str(mistake))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains
        return 141


def _dispatch(word: str = "--help", *rest: str) -> int:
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
        print(HELP.format(commands="\n".join(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items())))
    elif word == "--version":
        print(f"milepost {version('milepost')}")
    elif word.startswith("-"):
        flag = word.partition("=")[0]
        guess = nearest(flag, ("--help", "--version"), cutoff=0.7) or "`milepost serve` with that flag"
        raise ConfigError(f"{quoted(flag)} is not a command; did you mean {guess}?")
    else:
        raise ConfigError(f"unknown command {quoted(word)}; did you mean {nearest(word, COMMANDS)}?")
    return 0
