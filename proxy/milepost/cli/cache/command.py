"""The words of `milepost cache`, what it prints, and what it asks before it deletes."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from milepost.admin.key_file import find_admin_key
from milepost.cli.cache.clearing import Clearing, Target
from milepost.cli.cache.homes import (
    Home,
    Saved,
    conversations_in,
    distinct_folders,
    find_homes,
    model_folders,
)
from milepost.cli.flags import Parser
from milepost.cli.settings import models_folder, read_admin_settings
from milepost.cli.tables import Row, plain_console, print_table, short_id
from milepost.config.errors import ConfigError
from milepost.logs import escape
from milepost.store.io.saved_folder import is_own_folder

NOT_DONE_STATUS = 1
EPILOG = """\
examples:
  milepost cache list
  milepost cache clear 3fa9c2d1
  milepost cache clear --model Qwen3-8B
  milepost cache clear --all --yes"""
# The flags that both commands take, each with its value's name and its help.
PLACES = {
    "state-dir": ("DIR", "the state folder of a `milepost serve` that was given one"),
    "config": ("FILE", "its config file, for its state-dir and admin-key"),
    "admin-key": ("KEY", "its admin key, if it is running and was given one"),
}


def run(arguments: Sequence[str]) -> int:
    """Run the command, and return its exit status."""
    given = _parser().parse_args(arguments or ["--help"])
    flags = {key: value for key in PLACES if (value := getattr(given, key)) is not None}
    settings = read_admin_settings(flags, os.environ)
    models = models_folder(os.environ)
    for folder in given.slot_folders:
        if not folder.is_dir():
            raise ConfigError(f"--checkpoint-dir: {folder} is not a folder")
    if "state-dir" in flags and settings.state_dir and not settings.state_dir.is_dir():
        raise ConfigError(f"--state-dir: {settings.state_dir} is not a folder")

    try:
        homes = find_homes(models, settings.state_dir, given.slot_folders)
        foreign = _foreign_folders(models, settings.state_dir)
        if given.action == "list":
            _list(homes, as_json=given.json)
            _complain(foreign)
            return 0
        clearing = Clearing(homes, find_admin_key(settings))
        if given.all:
            clearing.problems += foreign
        return _clear(clearing, given)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None


def _parser() -> Parser:
    parser = Parser(
        prog="milepost cache",
        description="List or delete the saved conversations, whether or not Milepost is running.",
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="{list,clear}")
    listing = actions.add_parser("list", help="show what is saved, and where", allow_abbrev=False)
    listing.add_argument("--json", action="store_true", help="print it as JSON")

    clear = actions.add_parser("clear", help="delete saved conversations", allow_abbrev=False)
    what = clear.add_mutually_exclusive_group(required=True)
    what.add_argument("id", nargs="?", metavar="ID", help="one conversation, by its id's start")
    what.add_argument("--model", metavar="NAME", help="all the conversations of one model")
    what.add_argument("--all", action="store_true", help="every conversation")
    clear.add_argument("-y", "--yes", action="store_true", help="delete without asking")

    for action in (listing, clear):
        action.add_argument(
            "--checkpoint-dir",
            dest="slot_folders",
            action="append",
            default=[],
            type=Path,
            metavar="DIR",
            help="an engine's --slot-save-path that Milepost has no record of; repeatable",
        )
        for key, (metavar, meaning) in PLACES.items():
            action.add_argument(f"--{key}", dest=key, metavar=metavar, help=meaning)
    return parser


def _foreign_folders(models: Path, state: Path | None) -> list[str]:
    """Say which folders are left out because they are another user's, as after a `sudo`."""
    paths = model_folders(models)
    if state:
        paths.append(state.resolve())
    foreign = [path for path in paths if path.is_dir() and not is_own_folder(path)]
    return [f"{path} is a link or another user's folder, and is left alone" for path in foreign]


def _list(homes: Sequence[Home], *, as_json: bool) -> None:
    """Print the conversations, the latest first, and then the folders that hold any files."""
    conversations = [saved for home in homes for saved in conversations_in(home)]
    conversations.sort(key=lambda saved: saved.last_used, reverse=True)
    sizes = {folder.path: size for folder in distinct_folders(homes) if (size := folder.size())}
    if as_json:
        folders = [{"path": str(path), "bytes": size} for path, size in sizes.items()]
        rows = [_as_json(saved) for saved in conversations]
        print(json.dumps({"conversations": rows, "folders": folders}, indent=2))
        return
    _show(conversations)
    print(f"{_counted(len(conversations))} saved, {decimal(sum(sizes.values()))} on disk.")
    for path, size in sizes.items():
        print(f"{decimal(size):>10}  {escape(str(path))}")


def _as_json(saved: Saved) -> dict[str, object]:
    return {
        "id": saved.id,
        "model": saved.model,
        "client": saved.client,
        "tokens": saved.tokens,
        "bytes": saved.size,
        "last_used": saved.last_used,
        "pinned": saved.pinned,
    }


def _show(conversations: Sequence[Saved]) -> None:
    """Print a table of conversations, unless there is none."""
    headings = ("Id (* pinned)", "Model", "Client", "Tokens", "Size", "Last used")
    print_table(plain_console(), headings, [_as_row(saved) for saved in conversations])


def _as_row(saved: Saved) -> Row:
    name = short_id(saved.id, pinned=saved.pinned)
    model = Path(saved.model).name
    last_used = "not saved yet"
    if saved.last_used:
        last_used = time.strftime("%Y-%m-%d %H:%M", time.localtime(saved.last_used))
    return name, model, saved.client or "", f"{saved.tokens:,}", decimal(saved.size), last_used


def _clear(clearing: Clearing, given: argparse.Namespace) -> int:
    """Choose, ask and delete. Return the exit status."""
    if given.all:
        targets = clearing.everything()
    elif given.model is not None:
        targets = clearing.of_model(given.model)
    else:
        targets = clearing.of_id(given.id)
    if not given.yes and not _is_confirmed(targets):
        print("Nothing was deleted.")
        return NOT_DONE_STATUS

    clearing.delete(targets, with_strays=given.all)
    if clearing.problems:
        _complain(clearing.problems)
        return NOT_DONE_STATUS
    print(f"Deleted {_counted(len(_conversations(targets)))}.")
    return 0


def _is_confirmed(targets: Sequence[Target]) -> bool:
    """Show what would go, and ask. Raises ConfigError if there is nobody to ask."""
    conversations = _conversations(targets)
    what = _counted(len(conversations))
    if sys.stdin is None or not sys.stdin.isatty():
        raise ConfigError(f"this would delete {what}, and there is no terminal to ask; add --yes")
    _show(conversations)
    if any(target.is_whole for target in targets):
        what += ", and any other saved prompts beside them"
    try:
        answer = input(f"Delete {what}? [y/N] ")
    except EOFError:
        return False
    return answer.strip().lower() in ("y", "yes")


def _conversations(targets: Sequence[Target]) -> list[Saved]:
    return [saved for target in targets for saved in target.conversations]


def _counted(count: int) -> str:
    if count == 1:
        return "1 conversation"
    return f"{count:,} conversations"


def _complain(problems: Sequence[str]) -> None:
    for problem in problems:
        print(f"milepost: {escape(problem)}", file=sys.stderr)
