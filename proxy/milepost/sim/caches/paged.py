"""Fixed blocks that all conversations share, as vLLM and SGLang keep them."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Any
from zlib import crc32

from milepost.sim.caches.base import Cache, Start, Task
from milepost.sim.tokens import Tokens

Event = dict[str, Any]


class PagedCache(Cache):
    def __init__(self, capacity: int = 1_000_000, *, block_size: int = 16, hybrid: bool = False) -> None:
        """`capacity` is in tokens. A hybrid model resumes only at the last whole block of an earlier prompt."""
        self.capacity, self.block_size, self.hybrid = capacity, block_size, hybrid
        self.blocks: OrderedDict[int, int] = OrderedDict()  # priorities by hash, least recently used first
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
        if task.session:
            self.sessions[task.session] = keys
        self._keep(task, task.tokens + output, keys, with_state=False)

    def wipe(self) -> None:
        for each in (self.blocks, self.states, self.sessions):
            each.clear()
        self.announce([{"type": "AllBlocksCleared"}])

    def _keys(self, tokens: Tokens, salt: str) -> list[int]:
        key, size = crc32(salt.encode()), self.block_size
        return [key := hash((key, tokens[end - size : end])) % 2**64 for end in range(size, len(tokens) + 1, size)]

    def _held(self, keys: list[int]) -> int:
        return next((index for index, key in enumerate(keys) if key not in self.blocks), len(keys))

    def _keep(self, task: Task, tokens: Tokens, keys: list[int], with_state: bool) -> None:
        held, events = self._held(keys), []
        if held < len(keys):
            events.append(self._stored(task, tokens, keys, held))
        if with_state and keys and keys[-1] not in self.states:
            self.states.add(keys[-1])
            whole_range = self._stored(task, tokens, keys, min(held, len(keys) - 1))
            events.append(whole_range | {"block_hashes": keys[-1:], "group_idx": 1, "kv_cache_spec_kind": "mamba"})
        # Tail first, so that a shared prefix outlasts what follows it.
        for key in reversed(keys):
            self.blocks[key] = max(self.blocks.pop(key, task.priority), task.priority)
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
        excess = len(self.blocks) - self.capacity // self.block_size
        if excess <= 0:
            return []
        shielded = {key for keys in self.sessions.values() for key in keys}
        ranked = shielded or any(self.blocks.values())
        order = sorted(self.blocks, key=lambda key: (key in shielded, self.blocks[key])) if ranked else self.blocks
        leaving = list(islice(order, excess))
        for key in leaving:
            del self.blocks[key]
        events: list[Event] = [{"type": "BlockRemoved", "block_hashes": leaving, "medium": "GPU"}]
        if states := self.states.intersection(leaving):
            self.states -= states
            events.append(events[0] | {"block_hashes": sorted(states), "group_idx": 1})
        return events
