"""This module adds KV events, priorities, sessions and recurrent states to the simulator's pool of blocks."""

from collections.abc import Callable
from typing import Any
from zlib import crc32

from milepost.sim.block_pool import BlockPool
from milepost.sim.model import Tokens
from rig.engines.caches.base import Cache, Start, Task

Event = dict[str, Any]


class PagedCache(BlockPool, Cache):
    def __init__(self, capacity: int = 1_000_000, *, block_size: int = 16, hybrid: bool = False) -> None:
        """`capacity` is in tokens. A hybrid model resumes only at the last whole block of an earlier prompt."""
        super().__init__(capacity)
        self.block_size, self.hybrid = block_size, hybrid
        self.keeps_copies = False  # as vLLM does of a block that it generates again
        self.spares: list[int] = []  # the older copies, which are the first to go
        self.priorities: dict[int, int] = {}
        self.states: set[int] = set()
        self.sessions: dict[str, list[int]] = {}
        self.announce: Callable[[list[Event]], None] = lambda events: None

    def begin(self, task: Task) -> Start:
        keys = self._keys(task.tokens[:-1], task.salt)
        held = self._held(keys)
        while self.hybrid and held and keys[held - 1] not in self.states:
            held -= 1
        self._keep(task, task.tokens, keys, with_state=self.hybrid)
        return Start(held * self.block_size)

    def end(self, task: Task, start: Start, output: Tokens) -> None:
        keys = self._keys(task.tokens + output, task.salt)
        prefilled = (len(task.tokens) - 1) // self.block_size
        if self.keeps_copies and (again := keys[prefilled : self._held(keys)]):
            self.spares += again
            self.announce([self._stored(task, task.tokens + output, keys[: prefilled + len(again)], prefilled)])
        if task.session:
            self.sessions[task.session] = keys
        self._keep(task, task.tokens + output, keys, with_state=False)

    def wipe(self) -> None:
        for each in (self.blocks, self.priorities, self.spares, self.states, self.sessions):
            each.clear()
        self.n_tokens = 0
        self.announce([{"type": "AllBlocksCleared"}])

    def _keys(self, tokens: Tokens, salt: str) -> list[int]:
        key, size = crc32(salt.encode()), self.block_size
        return [key := hash((key, tokens[end - size : end])) % 2**64 for end in range(size, len(tokens) + 1, size)]

    def _held(self, keys: list[int]) -> int:
        return self.match(keys) // self.block_size

    def _keep(self, task: Task, tokens: Tokens, keys: list[int], with_state: bool) -> None:
        held, events = self._held(keys), []
        if held < len(keys):
            events.append(self._stored(task, tokens, keys, held))
        if with_state and keys and keys[-1] not in self.states:
            self.states.add(keys[-1])
            whole_range = self._stored(task, tokens, keys, min(held, len(keys) - 1))
            events.append(whole_range | {"block_hashes": keys[-1:], "group_idx": 1, "kv_cache_spec_kind": "mamba"})
        self.store(keys, range(self.block_size, len(tokens) + 1, self.block_size))
        for key in keys:
            self.priorities[key] = max(self.priorities.get(key, task.priority), task.priority)
        if events := events + self._evict():
            self.announce(events)

    def _stored(self, task: Task, tokens: Tokens, keys: list[int], first: int) -> Event:
        return {
            "type": "BlockStored",
            "block_hashes": keys[first:],
            "parent_block_hash": keys[first - 1] if first else None,
            "token_ids": tokens[first * self.block_size : len(keys) * self.block_size],
            "block_size": self.block_size,
            "lora_id": None,
            "medium": "GPU",
            "cache_salt": task.salt,
        }

    def _evict(self) -> list[Event]:
        excess = len(self.blocks) - int(self.capacity // self.block_size)
        events: list[Event] = []
        while self.spares and excess + len(self.spares) > 0:
            events.append({"type": "BlockRemoved", "block_hashes": [self.spares.pop(0)], "medium": "GPU"})
        if excess <= 0:
            return events
        shielded = {key for keys in self.sessions.values() for key in keys}
        if shielded or any(self.priorities.values()):
            victims = sorted(self.blocks, key=lambda key: (key in shielded, self.priorities[key]))[:excess]
            for key in reversed(victims):
                self.blocks.move_to_end(key, last=False)
        leaving = self.evict()
        for key in leaving:
            del self.priorities[key]
        events.append({"type": "BlockRemoved", "block_hashes": leaving, "medium": "GPU"})
        if states := self.states.intersection(leaving):
            self.states -= states
            events.append(events[-1] | {"block_hashes": sorted(states), "group_idx": 1})
        return events
