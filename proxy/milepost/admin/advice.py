"""What is wrong with a backend, and the engine flags that would help. The doctor and the findings share these."""

from collections import Counter
from collections.abc import Iterator

from milepost.admin.schemas import FindingView
from milepost.config import Settings
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.gateway.tenancy import WAY_OUT
from milepost.insight.advice import lacks_folder
from milepost.store.limits import DAILY_BYTES
from milepost.store.store import CheckpointStore
from milepost.store.upkeep.probe import OTHER_FOLDER

SAVE_PATH = "Start it with --slot-save-path DIR, one writable folder for all servers of a model."
FAILING_SAVES = "Check that its folder is writable and has room. Its own log may say more."
SAME_FOLDER = "Give --checkpoint-dir the engines' --slot-save-path, or leave it out."
FAILING = "Its own log should say why. Milepost sends it a request now and then, and takes it back when one is served."
FROZEN = "Restart it. Milepost does that itself under `milepost run`."
DOWN = "Check that it is running, and its own log. Milepost takes it back as soon as it works."
DRAINED = "Resume a backend on the dashboard, or with POST /admin/backends/NAME/resume."
CRASHING = "The engine's log should say why. Milepost's own names the request, with the error request_crashes_engine."


def fleet_advice(fleet: Fleet) -> Iterator[FindingView]:
    """Say what keeps requests from being served."""
    if fleet.is_drained(None):
        title = "Every backend is drained, so every request is refused"
        yield FindingView("backends_drained", title, DRAINED, next(iter(fleet.backends)))
    else:
        for pool in filter(fleet.is_drained, fleet.pools):
            title = f"Every backend of {pool.model or 'the unlisted models'} is drained, so its requests are refused"
            yield FindingView("backends_drained", title, DRAINED, pool.backends[0].name)
    for backend in fleet.backends.values():
        if backend.frozen.is_set():
            yield FindingView("backend_frozen", f"It is frozen: {backend.reason}", FROZEN, backend.name)
        elif backend.health is Health.DOWN and backend.reason == backend.standing.reason:
            yield FindingView("backend_failing", f"It is left out: {backend.reason}", FAILING, backend.name)
        elif backend.health is Health.DOWN and not backend.draining:
            yield FindingView("backend_down", f"It is down: {backend.reason}", DOWN, backend.name)
    for name, count in Counter(fleet.crashes.culprits()).items():
        title = "A request has crashed it, and is refused for now"
        yield FindingView("request_crashes_engine", title, CRASHING, name, count)


def store_advice(store: CheckpointStore, name: str, now: float) -> Iterator[FindingView]:
    """Say where the store holds back on a backend, and why."""
    backend = store.backends[name]
    if backend.capabilities.other_folder:
        yield FindingView("store_limited", f"Its files are not thinned or deleted: {OTHER_FOLDER}", SAME_FOLDER, name)
    if store.paused:
        title = "Saves are paused: the folder's disk or the host's memory is nearly full"
        yield FindingView("store_limited", title, "Free some space, or lower --prompt-cache-budget.", name)
    if store.allowance(backend, now)[1] > 1:
        hourly = store.limits.writes
        limit = f"{DAILY_BYTES / 1e9:,.0f} GB a day" if hourly is None else f"{hourly / 1e9:,.3g} GB an hour"
        fix = "Raise --prompt-cache-writes, or put the folder in RAM and mount it with --checkpoint-dir."
        yield FindingView(
            "write_limit", f"The write limit of {limit} binds, so only the best saves are made", fix, name
        )


def advice(backend: Backend, settings: Settings, unable: str | None, uncounted: bool) -> Iterator[FindingView]:
    """Advise on a backend. `unable` is why it saves no checkpoints; `uncounted`, that its answers lack a count."""
    engine, name = backend.engine, backend.name
    if not backend.answered:
        return
    if unable:
        fix = SAVE_PATH if lacks_folder(unable) else FAILING_SAVES
        yield FindingView("engine_flag", f"It saves no checkpoints: {unable}", fix, name)
    for title, fix in engine.advice(uncounted):
        yield FindingView("engine_flag", title, fix, name)
    if len(settings.tenants) > 1 and not (engine.salts or engine.isolates_slots or backend.settings.tenants):
        yield FindingView("cannot_salt", "It has no cache_salt, so it serves one tenant", WAY_OUT, name)
