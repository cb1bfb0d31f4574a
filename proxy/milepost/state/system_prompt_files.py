"""Keep the text that `--repair system-prompt` remembers, in one private file for each conversation.

A file is named `CHAIN-NAME.json`. The chain is the conversation's id in the admin API, so that its
text can be deleted without reading any file. The functions block.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from milepost.dialects.system_prompt import Conversation
from milepost.private_files import DRAFT, replace_private

VERSION = 1
FOLDER = "system-prompts"
_FILE_NAME = re.compile(r"(?P<chain>[0-9a-f]{16})-(?P<name>[0-9a-f]+)\.json")


class Kept(NamedTuple):
    """A conversation, with the chain by which its user can delete it."""

    chain: int
    conversation: Conversation

    @property
    def file_name(self) -> str:
        """Return the name of its file."""
        return f"{self.chain:016x}-{self.conversation.name}.json"


class _Versioned(msgspec.Struct):
    version: int


class _File(_Versioned):
    conversation: Conversation


def system_prompts_folder(
    model_folder: Path | None, state_folder: Path | None, port: int
) -> Path | None:
    """Return where the files lie: with the model's under `milepost run`, or else with the state."""
    if model_folder:
        return model_folder / FOLDER
    if state_folder:
        return state_folder / f"{FOLDER}-{port}"
    return None


def pattern_for(chain: int | None) -> str:
    """Return the glob pattern of a chain's files, or with None that of all files."""
    if chain is None:
        return "*"
    return f"{chain:016x}-*"


def read_all(folder: Path) -> list[Kept]:
    """Return a folder's conversations, the least recent first, and delete what crashes have left.

    A file of a later version stays, unread.
    """
    by_time: list[tuple[int, Kept]] = []
    with suppress(OSError):  # if the cause lasts, the first write reports it
        for path in list(folder.iterdir()):
            with suppress(OSError):
                if kept := _read(path):
                    by_time.append((path.stat().st_mtime_ns, kept))
    by_time.sort(key=lambda timed: timed[0])
    return [kept for _, kept in by_time]


def write(folder: Path, kept: Kept) -> None:
    """Write a conversation's file. Raises OSError."""
    contents = _File(VERSION, kept.conversation)
    replace_private(folder / kept.file_name, msgspec.json.encode(contents))


def delete(folder: Path, pattern: str) -> None:
    """Delete the files that match a glob pattern. Raises OSError."""
    for path in list(folder.glob(pattern)):
        path.unlink(missing_ok=True)


def _read(path: Path) -> Kept | None:
    """Return a file's conversation, if it has one. A draft or a damaged file is deleted."""
    if path.suffix == DRAFT:
        path.unlink()
    named = _FILE_NAME.fullmatch(path.name)
    if named is None:
        return None
    data = path.read_bytes()
    with suppress(ValueError):
        if msgspec.json.decode(data, type=_Versioned).version != VERSION:
            return None
        conversation = msgspec.json.decode(data, type=_File).conversation
        if conversation.name == named["name"]:
            return Kept(int(named["chain"], 16), conversation)
    path.unlink()
    return None
