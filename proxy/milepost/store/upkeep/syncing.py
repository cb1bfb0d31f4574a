"""Drop the saved files that a host may not have written to its disk before it went down.

An engine does not sync what it saves, and a file with a hole in it restores with other answers.
Where Milepost can read a file, its hash shows that. Any other is trusted only once the engine that
wrote it has outlived the host's write-back.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import structlog

from milepost.core.slot_files import SlotFile
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.state.local import State
from milepost.store.changes import FilesJudged

log = structlog.get_logger()

# Linux starts to write after 35 s. The rest is for the writing, and for noticing a dead host.
SYNC_SECONDS = 120.0


@dataclass(slots=True)
class SyncWatch:
    """Watches the engines that wrote the unsynced files, until those are safe or lost."""

    fleet: Fleet
    state: State
    clock: Callable[[], float]
    # The engines that wrote them, by instance, for as long as their host has stayed up.
    _writers: dict[str, Backend] = field(default_factory=dict)
    # When each of them was first seen.
    _since: dict[tuple[str, str, int], float] = field(default_factory=dict)

    def judge(self) -> None:
        """Record which unsynced files must be on disk by now, and which may never be."""
        store = self.state.ledger.store
        now = self.clock()
        if store is None:
            return
        unsynced = {_key(file): file for file in store.catalogue.files.values() if not file.synced}
        self._since = {key: self._since.get(key, now) for key in unsynced}
        wanted = {file.writer for file in (*unsynced.values(), *store.catalogue.being_written)}
        self._follow_writers(wanted)
        # An engine that has not been asked yet may prove to be the writer.
        backends = self.fleet.backends.values()
        undecided = not backends or any(backend.health is Health.UNKNOWN for backend in backends)
        replaced = {
            known.capabilities.instance
            for name, known in store.backends.items()
            if self._is_usable(name)
        }
        synced: list[str] = []
        lost: list[str] = []
        for key, file in unsynced.items():
            if file.writer in self._writers:
                if now - self._since[key] >= SYNC_SECONDS:
                    synced.append(file.name)
            elif not undecided or file.writer in replaced:
                lost.append(file.name)
        if lost:
            log.warning(
                "an engine went away just after it saved, so its latest files are dropped",
                files=len(lost),
            )
        if synced or lost:
            self.state.record(FilesJudged(tuple(synced), tuple(lost)))

    def _follow_writers(self, wanted: set[str]) -> None:
        """Keep the usable engines, and those of the `wanted` instances whose host is still up."""
        writers = {
            instance: backend for instance, backend in self._writers.items() if instance in wanted
        }
        for backend in self.fleet.backends.values():
            if backend.usable:
                writers[backend.engine.info.instance] = backend
        self._writers = {
            instance: backend
            for instance, backend in writers.items()
            if self._is_up(instance, backend)
        }

    def _is_up(self, instance: str, backend: Backend) -> bool:
        """Tell whether a process's host is known to be up. A router outlives its models."""
        if self.fleet.backends.get(backend.name) is not backend:
            return False
        if backend.swappable and backend.server:
            return backend.server.usable
        return backend.usable and backend.engine.info.instance == instance

    def _is_usable(self, name: str) -> bool:
        return name in self.fleet.backends and self.fleet.backends[name].usable


def _key(file: SlotFile) -> tuple[str, str, int]:
    return file.name, file.writer, hash(file.entry.prompt.keys)
