"""A small slot-file format of no engine's, and a folder of tiers that saves it by an injected clock."""

import json
import os
import struct
from hashlib import shake_128

import numpy as np

from milepost.store.file_format import Band, Blueprint, Layout, State, Summary
from milepost.store.io.shared_folder import SharedFolder
from milepost.store.io.tiers import TieredFolder

HEAD = 256
BANDS = ((24, 1), (2, 4))  # width and lanes
ROW = 32
STATE = 4_000
PLENTY = 10**8
A, B, C = (f"milepost-a-{number}.bin" for number in range(3))


def ids(count, branch_at=None):
    """Return the ids of one conversation, or of a branch of it."""
    tokens = np.arange(count, dtype="<i4")
    if branch_at is not None:
        tokens[branch_at:] += 100_000
    return tokens.tobytes()


class ToyFormat:
    """A JSON header, the ids, a band of keys, a transposed band of values, the live state and the checkpoints."""

    def read(self, descriptor):
        try:
            count, positions, has_state = json.loads(os.pread(descriptor, HEAD, 0))
        except ValueError:
            return None
        return lay_out(os.pread(descriptor, 4 * count, HEAD), positions, has_state).layout

    def summarise(self, descriptor):
        return Summary()

    def compose(self, shape, tokens, live, checkpoints):
        return lay_out(tokens, [state.position for state in checkpoints], live is not None)


def lay_out(tokens, positions, has_state):
    count = len(tokens) // 4
    head = json.dumps([count, list(positions), has_state]).encode().ljust(HEAD) + tokens
    bands = (Band(len(head), *BANDS[0]), Band(len(head) + count * BANDS[0][0], *BANDS[1]))
    start = len(head) + count * ROW
    states = [State(at, STATE, 0, start + index * STATE) for index, at in enumerate([count, *positions] * has_state)]
    layout = Layout(bytes([1 + has_state]), tokens, bands, None, next(iter(states), None), tuple(states[1:]))
    return Blueprint(start + len(states) * STATE, [(0, head)], layout)


def toy_file(tokens, positions=(), has_state=True):
    """Return the file that an engine would save. Each row depends on its token, and each state on its prefix."""
    blueprint = lay_out(tokens, positions, has_state)
    rows = b"".join(shake_128(token).digest(ROW) for (token,) in struct.iter_unpack("4s", tokens))
    table = np.frombuffer(rows, np.uint8).reshape(-1, ROW)
    values = table[:, 24:].reshape(-1, 4, 2).transpose(1, 0, 2)
    states = [state for state in (blueprint.layout.live, *blueprint.layout.checkpoints) if state]
    blobs = [shake_128(tokens[: 4 * state.position]).digest(STATE) for state in states]
    return b"".join([blueprint.literals[0][1], table[:, :24].tobytes(), values.tobytes(), *blobs])


class ToyFolder(TieredFolder):
    def __init__(self, root, ram_budget=PLENTY, shared=False):
        """With `shared`, `ram` is the engine's folder on disk."""
        self.time = 0.0
        self.ram = root / ("slots" if shared else "ram")
        self.ram.mkdir(parents=True, exist_ok=True)
        self.shared = SharedFolder(self.ram) if shared else None
        self.disk = self.shared.path if shared else root / "disk"
        if not shared:
            self.disk.mkdir(exist_ok=True)
        super().__init__(self.ram, self.disk, ToyFormat(), ram_budget, lambda: self.time, self.shared)

    async def __aenter__(self):
        await self.open(background=False)
        return self

    async def __aexit__(self, *error):
        await self.close()

    async def save(self, name, data, replaces=None, keep=list):
        await self.make_room(name, len(data))
        (self.ram / name).write_bytes(data)
        saved = await self.saved(name, [replaces] if replaces else [], keep)
        if replaces:
            await self.unlink(replaces)
        return saved

    async def load(self, name, tokens=None, **options):
        async with self.stage(name, tokens, **options) as staged:
            return (self.ram / staged.name).read_bytes()

    async def wait(self, seconds):
        self.time += seconds
        await self.write_due()
        await self.settle()

    async def settle(self):
        await self._threads.settle()


def files_in(folder):
    return [path for path in folder.rglob("*") if not path.is_dir()]
