"""Remember conversations for `--repair system-prompt`, in memory and in private files.

This is the one part of the state that holds prompt text. So it stays out of the ledger, and with
that out of Redis. `dialects.system_prompt` makes the decisions.
"""

import asyncio
import secrets
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from sys import getsizeof
from typing import NamedTuple

import structlog

from milepost.dialects import Dialect
from milepost.dialects.raw_json import UNEXPECTED_JSON
from milepost.dialects.system_prompt import Conversation, body_for, conversation_after
from milepost.dialects.turn_reader import Sender, TurnReader
from milepost.private_files import Write, writing
from milepost.state import system_prompt_files as files
from milepost.state.ledger import Ledger
from milepost.state.system_prompt_files import Kept

# Those that have had only one turn are bounded apart, so that a flood of them costs no other.
MAX_NEW_CONVERSATIONS = 128
MAX_CONVERSATIONS = 256
MAX_BYTES = 16 << 20  # for each of the two kinds
_WARNING = "cannot write or delete the kept system prompts"
_DIGEST_BYTES = 44  # the memory that an integer and its place in a tuple take


class Repaired(NamedTuple):
    """A request's body for the engine, and what to remember of it."""

    body: bytes
    conversation: Conversation | None = None


class SystemPrompts:
    """The conversations that are remembered. Its methods are for the event loop."""

    def __init__(self) -> None:
        self._kept: dict[str, Kept] = {}  # by name, the least recent first
        self._sizes: dict[str, int] = {}  # by name
        self._reader = TurnReader()
        # It has a thread to itself, so that no request waits behind a slow disk.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="milepost-repair")
        self._folder: Path | None = None
        # The work that is due on disk, in order: a file to write, or None for a pattern to delete.
        self._due = OrderedDict[str, Kept | None]()
        self._due_lock = threading.Lock()  # never held during I/O, so the event loop may take it
        self._disk_lock = threading.Lock()

    @asynccontextmanager
    async def opened(self, ledger: Ledger, folder: Path | None) -> AsyncIterator[None]:
        """Load a folder's files, and keep them up to date while the context is open.

        This is done with the repair off too, so that deleting a conversation still deletes them.
        """
        self._folder = folder
        if folder:
            for kept in await asyncio.to_thread(files.read_all, folder):
                self._add(kept)
        ledger.on_chain_forgotten = self.forget
        try:
            async with writing(self._next_write, _WARNING):
                yield
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    async def repair(self, dialect: Dialect, body: bytes, sender: Sender) -> Repaired:
        """Return a body with its conversation's cached system prompt. Nothing is remembered yet.

        Requests of different senders are never one conversation.
        """
        if not dialect.history:
            return Repaired(body)
        known = [kept.conversation for kept in reversed(self._kept.values())]
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._repair, dialect, body, sender, known)

    def keep(self, conversation: Conversation, chain: int) -> None:
        """Remember a conversation, in place of its earlier turn."""
        kept = Kept(chain, conversation)
        self._add(kept)
        if conversation.name in self._kept:
            self._schedule(kept.file_name, kept)

    def forget(self, chain: int) -> None:
        """Forget a chain's conversations. Their files are deleted in the background."""
        for kept in list(self._kept.values()):
            if kept.chain == chain:
                self._drop(kept)
        self._schedule(files.pattern_for(chain), None)

    async def flush(self) -> None:
        """Wait until the files agree with what is remembered now, or that has failed."""
        try:
            await asyncio.to_thread(self._update_files)
        except OSError as error:
            structlog.get_logger().warning(_WARNING, cause=str(error))

    def _repair(
        self, dialect: Dialect, body: bytes, sender: Sender, known: Sequence[Conversation]
    ) -> Repaired:
        """Do the work of `repair`, in its thread. An odd body is left for the backend to judge."""
        turn = None
        with suppress(*UNEXPECTED_JSON):
            turn = self._reader.read(dialect, body, sender)
        if turn is None:
            return Repaired(body)
        conversation = conversation_after(turn, known, new_name=secrets.token_hex(8))
        return Repaired(body_for(dialect, body, turn, conversation), conversation)

    def _add(self, kept: Kept) -> None:
        """List a conversation as the most recent, and drop the least recent of its kind for it."""
        name = kept.conversation.name
        earlier = self._kept.pop(name, None)
        if earlier and earlier.chain != kept.chain:
            self._schedule(earlier.file_name, None)
        self._kept[name] = kept
        self._sizes[name] = _size_of(kept.conversation)

        is_new = _is_new(kept)
        max_count = MAX_CONVERSATIONS
        if is_new:
            max_count = MAX_NEW_CONVERSATIONS
        same_kind = [other for other in reversed(self._kept.values()) if _is_new(other) == is_new]
        size = 0
        for count, other in enumerate(same_kind, start=1):
            size += self._sizes[other.conversation.name]
            if count > max_count or size > MAX_BYTES:
                self._drop(other)

    def _drop(self, kept: Kept) -> None:
        del self._kept[kept.conversation.name]
        del self._sizes[kept.conversation.name]
        self._schedule(kept.file_name, None)

    def _schedule(self, pattern: str, kept: Kept | None) -> None:
        if self._folder is None:
            return
        with self._due_lock:
            self._due[pattern] = kept
            self._due.move_to_end(pattern)

    def _next_write(self, last: bool) -> Write | None:
        if not self._due:
            return None
        return self._update_files

    def _update_files(self) -> None:
        """Do the work that is due on disk. This blocks, and raises any OSError only at the end."""
        if self._folder is None:
            return
        errors = []
        with self._disk_lock:
            with self._due_lock:
                due = self._due
                self._due = OrderedDict()
            for pattern, kept in due.items():
                try:
                    if kept:
                        files.write(self._folder, kept)
                    else:
                        files.delete(self._folder, pattern)
                except OSError as error:  # a full disk must not keep a file from being deleted
                    errors.append(error)
        if errors:
            raise errors[0]


def _is_new(kept: Kept) -> bool:
    return len(kept.conversation.digests) == kept.conversation.opening_items


def _size_of(conversation: Conversation) -> int:
    """Estimate the bytes of memory that a conversation takes. A note's edits repeat its text."""
    size = sum(map(getsizeof, conversation.system + conversation.reminders))
    size += sum(2 * getsizeof(note.text) for note in conversation.notes)
    return size + _DIGEST_BYTES * len(conversation.digests)
