"""Keep in the state folder what the history needs after a restart. With Redis, that keeps it.

| File | Holds |
|---|---|
| `spared-PORT.json` | The total gain, and the timings of long prefills. Nothing of any prompt. |
| `conversations-PORT.msgpack` | The conversations, their last turns' hashes, and the findings. |

Nothing but reports rests on them, so a file that is damaged is started again.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from xxhash import xxh3_64_hexdigest

from milepost.config import Settings
from milepost.core.prefill_speed import TimedPrefill
from milepost.insight.causes import Served
from milepost.insight.conversations import Conversation
from milepost.insight.history import History, Tally, Total
from milepost.insight.turns import weight
from milepost.private_files import Write, remove_drafts, replace_private, writing
from milepost.state import codec
from milepost.state.changes import HistoryState
from milepost.state.ledger import Ledger
from milepost.state.wire import Snapshot

VERSION = 1  # of `spared-PORT.json`; the other file has the version of `wire`
TOTAL_INTERVAL = 5.0  # seconds between writes, and so of requests that a crash leaves uncounted
CONVERSATIONS_INTERVAL = 60.0
MAX_STORED_TURNS = 256
MAX_STORED_WEIGHT = 250_000  # about 2 MB

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Prefills(msgspec.Struct):
    """One model's long prefills on one backend, each as its tokens, its depth and its seconds."""

    backend: str
    model: str
    timings: list[tuple[_Positive, _Positive, _Positive]]


class _Spared(msgspec.Struct):
    """The contents of `spared-PORT.json`."""

    version: int = VERSION
    seconds: float = 0.0
    tokens: int = 0
    requests: int = 0
    since: float | None = None
    prefills: list[_Prefills] = msgspec.field(default_factory=list)
    setup: str = ""  # see `_setup_digest`


class _Schedule:
    """Says when a file is worth writing: once it is out of date, and not too often."""

    def __init__(self, interval: float, clock: Callable[[], float], history: History) -> None:
        self._interval = interval
        self._clock = clock
        self._history = history
        self._requests = history.tally.total.requests  # as of the last write
        self._forgotten = history.forgotten
        self._written_at = -math.inf

    def is_due(self, last: bool) -> bool:
        """Tell whether to write now. A deleted conversation does not wait for the interval."""
        requests = self._history.tally.total.requests
        may_write = last or self._clock() - self._written_at >= self._interval
        has_new_requests = may_write and requests != self._requests
        if not has_new_requests and self._history.forgotten == self._forgotten:
            return False
        self._requests = requests
        self._forgotten = self._history.forgotten
        self._written_at = self._clock()
        return True


@asynccontextmanager
async def history_kept(
    ledger: Ledger, folder: Path, port: int, settings: Settings, clock: Callable[[], float]
) -> AsyncIterator[None]:
    """Load the history from its files, and keep them up to date while the context is open."""
    spared_path = folder / f"spared-{port}.json"
    conversations_path = folder / f"conversations-{port}.msgpack"
    with suppress(OSError):  # a draft may still list a conversation that has since been deleted
        await asyncio.to_thread(remove_drafts, spared_path)
        await asyncio.to_thread(remove_drafts, conversations_path)
    spared = await asyncio.to_thread(_read_spared, spared_path)
    earlier = await asyncio.to_thread(_read_state, conversations_path)
    history = ledger.history
    setup = _setup_digest(settings)
    if spared:
        _take_in(history, spared)
    if earlier:
        if spared is None or spared.setup != setup:  # the change may have mended its findings
            earlier = replace(earlier, tally=None)
        ledger.apply(earlier, clock())

    spared_schedule = _Schedule(TOTAL_INTERVAL, clock, history)
    conversations_schedule = _Schedule(CONVERSATIONS_INTERVAL, clock, history)

    def spared_due(last: bool) -> Write | None:
        if spared is None or not spared_schedule.is_due(last):
            return None
        return partial(replace_private, spared_path, msgspec.json.encode(_spared(history, setup)))

    def conversations_due(last: bool) -> Write | None:
        if earlier is None or not conversations_schedule.is_due(last):
            return None
        return partial(_write_state, conversations_path, _state_of(history))

    async with (
        writing(spared_due, "cannot write the total of what Milepost has spared"),
        writing(conversations_due, "cannot write the list of conversations"),
    ):
        yield


def read_conversations(folder: Path) -> dict[int, Conversation]:
    """Return the conversations that a state folder lists, by each of their chains. This blocks."""
    by_chain: dict[int, Conversation] = {}
    for path in folder.glob("conversations-*.msgpack"):
        state = _read_state(path) or HistoryState()
        for conversation in state.conversations:
            by_chain |= dict.fromkeys(conversation.all_chains, conversation)
    return by_chain


def forget_conversations(folder: Path, chains: Collection[int] | None) -> None:
    """Take the conversations of these chains, or of all, out of a folder that no Milepost uses.

    This blocks, and raises OSError if a file cannot be changed.
    """
    for path in folder.glob("conversations-*.msgpack"):
        if chains is None:
            path.unlink(missing_ok=True)
        elif state := _read_state(path):
            _write_state(path, _without(state, set(chains)))


def _without(state: HistoryState, chains: set[int]) -> HistoryState:
    """Return a stored history without the conversations that have any of these chains."""
    kept = []
    gone = set(chains)
    for conversation in state.conversations:
        if conversation.all_chains & chains:
            gone |= conversation.all_chains
        else:
            kept.append(conversation)
    turns = tuple(turn for turn in state.turns if turn.prompt.chain not in gone)
    return replace(state, turns=turns, conversations=tuple(kept))


def _setup_digest(settings: Settings) -> str:
    """Return a digest of the settings that the advice on misses asks for."""
    advised = (
        settings.repairs,
        settings.steer,
        settings.strategy,
        settings.prompt_cache,
        settings.prompt_cache_policy,
        [(backend.name, backend.options) for backend in settings.backends],
    )
    return xxh3_64_hexdigest(ascii(advised).encode())


def _read_spared(path: Path) -> _Spared | None:
    """Return a file's totals, or None if it is from a later release and must be left alone."""
    with suppress(OSError, ValueError, RecursionError):
        stored = msgspec.json.decode(path.read_bytes(), type=dict)
        version = stored.get("version")
        if isinstance(version, int) and version > VERSION:
            return None
        return msgspec.convert(stored, _Spared)
    return _Spared()


def _take_in(history: History, spared: _Spared) -> None:
    history.earlier = Total(spared.seconds, spared.tokens, spared.requests, spared.since)
    for prefills in spared.prefills:
        timings = (
            TimedPrefill(round(tokens), depth, seconds)
            for tokens, depth, seconds in prefills.timings
        )
        history.prefills.add(prefills.backend, prefills.model, timings)


def _spared(history: History, setup: str) -> _Spared:
    total = history.total
    prefills = [
        _Prefills(backend, model, [(timed.tokens, timed.depth, timed.seconds) for timed in timings])
        for backend, model, timings in history.prefills.listed()
    ]
    return _Spared(
        VERSION, total.seconds, total.tokens, total.requests, total.since, prefills, setup
    )


def _read_state(path: Path) -> HistoryState | None:
    """Return a file's history, or None if it is from a later release and must be left alone."""
    try:
        document = codec.decode(path.read_bytes())
    except codec.NewerFormat:
        return None
    except (OSError, codec.Corrupt):
        return HistoryState()
    match document:
        case Snapshot(changes=(HistoryState() as state,)):
            return state
    return HistoryState()


def _write_state(path: Path, state: HistoryState) -> None:
    replace_private(path, codec.encode(Snapshot({}, 0.0, (state,))))


def _state_of(history: History) -> HistoryState:
    """Return a copy of what is stored, which another thread may encode."""
    return HistoryState(
        turns=_latest_turns(list(history.turns)),
        tally=Tally(recurrences=deepcopy(history.tally.recurrences)),
        conversations=tuple(map(copy, history.conversations)),
    )


def _latest_turns(turns: list[Served]) -> tuple[Served, ...]:
    """Return copies of as many of the last turns as are stored, in their order."""
    latest: list[Served] = []
    total_weight = 0
    for turn in reversed(turns[-MAX_STORED_TURNS:]):
        total_weight += weight(turn)
        if latest and total_weight > MAX_STORED_WEIGHT:
            break
        latest.append(copy(turn))
    return tuple(reversed(latest))
