"""Models that differ a little, an engine whose files cannot be seen, and an in-process Milepost with the store."""

import os
import shutil
from contextlib import asynccontextmanager

import gguf

from milepost.app import serving
from milepost.config import BackendSettings, Settings
from milepost.engines.llamacpp import probe
from milepost.engines.slots.weights import has_kind
from rig.make_models import model_path
from rig.one_server import Rig
from tests.state.scenes import eventually
from tests.support.client import until


def own_model(folder, kind="attention"):
    """A copy of a model, which a test may change."""
    return shutil.copyfile(model_path(kind), folder / "model.gguf")


def change_row(path, tensor="token_embd.weight", row=31_337):
    """Negate one row of a tensor in place. The file keeps its size and its modification time."""
    before = path.stat()
    rows = next(found.data for found in gguf.GGUFReader(path, "r+").tensors if found.name == tensor)
    rows[row] *= -1
    rows.flush()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_with_changed(path, **where):
    """Put another file under the same name. An engine that has loaded the old one keeps it."""
    other = shutil.copy2(path, path.with_suffix(".new"))
    change_row(other, **where)
    other.replace(path)


def hide_process(monkeypatch, vocabulary=None):
    """Make the engines of an in-process Milepost look as those of another machine do, with fewer tokens to try."""
    monkeypatch.setattr(probe, "find_process", lambda *_: None)
    if vocabulary:
        monkeypatch.setattr(probe.LlamaProbe, "_vocabulary", vocabulary)


@asynccontextmanager
async def store_before(*engines, folder, mounted=True, **more):
    """Yields a client of the first engine. The state outlasts the block, so that a second block is a restart."""
    backends = tuple(BackendSettings(engine.url, f"gpu{number}") for number, engine in enumerate(engines))
    given = {"state_dir": folder / "state", "checkpoint_dir": slots_in(folder) if mounted else None, **more}
    async with serving(Settings(backends, port=0, steer="store", probe_interval=0.1, **given)) as proxy:
        await proxy.ready()
        yield Rig(engines[0], proxy, slots_in(folder))


def slots_in(folder):
    (folder / "slots").mkdir(exist_ok=True)
    return folder / "slots"


def store_of(proxy):
    return proxy.context.state.ledger.store


def group_of(proxy, backend=None):
    """The group of a backend's present process, or None."""
    store = store_of(proxy)
    name = backend or next(iter(proxy.context.fleet.backends), None)
    known = store.backends.get(name)
    return None if known is None or known.pending else store.catalogue.groups.get(known.capabilities.group)


async def measured(proxy, backend=None, quiet=True):
    await until(lambda: (group := group_of(proxy, backend)) and group.resumes)
    await until(lambda: not (quiet and proxy.context.state.ledger.leases))


async def on_record(proxy, kind):
    """Wait until the backend's weights have a fingerprint of this kind, and nothing is left to find out."""

    def is_done():
        group = group_of(proxy)
        prospects = any(known.capabilities.prospects for known in store_of(proxy).backends.values())
        return group and group.resumes and has_kind(group.fingerprints, kind) and not prospects

    await eventually(is_done, seconds=150)
    await until(lambda: not proxy.context.state.ledger.leases)


async def last_request(client):
    """The record of the request that has just been answered."""
    ledger = client.proxy.context.state.ledger
    await until(lambda: not any(lease.request for lease in ledger.leases.values()))
    return ledger.history.records[-1]
