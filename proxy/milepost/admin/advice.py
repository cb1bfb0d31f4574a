"""Say what is wrong with a backend, and which engine flags would help.

`milepost doctor` and the findings of /admin/stats share these texts.
"""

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

FIX_NO_FOLDER = (
    "Start it with --slot-save-path DIR, one writable folder for all servers of a model."
)
FIX_FAILING_SAVES = "Check that its folder is writable and has room. Its own log may say more."
FIX_UNFIT_ENGINE = (
    "Its folder is not the cause, and its own log may say more. "
    "Milepost serves it without saving; for the store, use a current llama.cpp."
)
FIX_WINDOW = "Until then Milepost serves it without the store, and restores nothing."
FIX_OTHER_FOLDER = "Give --checkpoint-dir the engines' --slot-save-path, or leave it out."
FIX_PAUSED_SAVES = "Free some space, or lower --prompt-cache-budget."
FIX_WRITE_LIMIT = (
    "Raise --prompt-cache-writes, or put the folder in RAM and mount it with --checkpoint-dir."
)
FIX_FAILING = (
    "Its own log should say why. "
    "Milepost sends it a request now and then, and takes it back when one is served."
)
FIX_FROZEN = "Restart it. Milepost does that itself under `milepost run`."
FIX_DOWN = "Check that it is running, and its own log. Milepost takes it back as soon as it works."
FIX_DRAINED = "Resume a backend on the dashboard, or with POST /admin/backends/NAME/resume."
FIX_CRASHING = (
    "The engine's log should say why. "
    "Milepost's own names the request, with the error request_crashes_engine."
)


def fleet_advice(fleet: Fleet) -> Iterator[FindingView]:
    """Yield a finding for everything that keeps requests from being served."""
    yield from _drain_advice(fleet)
    for backend in fleet.backends.values():
        yield from _health_advice(backend)
    for name, count in Counter(fleet.crashes.culprits()).items():
        title = "A request has crashed it, and is refused for now"
        yield FindingView("request_crashes_engine", title, FIX_CRASHING, name, count)


def _drain_advice(fleet: Fleet) -> Iterator[FindingView]:
    """Yield one finding if the whole fleet is drained, or else one for each pool that is."""
    if fleet.is_drained(None):
        title = "Every backend is drained, so every request is refused"
        yield FindingView("backends_drained", title, FIX_DRAINED, next(iter(fleet.backends)))
        return
    for pool in filter(fleet.is_drained, fleet.pools):
        model = pool.model or "the unlisted models"
        title = f"Every backend of {model} is drained, so its requests are refused"
        yield FindingView("backends_drained", title, FIX_DRAINED, pool.backends[0].name)


def _health_advice(backend: Backend) -> Iterator[FindingView]:
    """Yield a finding if a backend is frozen, left out for failing requests, or down."""
    name = backend.name
    reason = backend.reason
    is_down = backend.health is Health.DOWN
    if backend.frozen.is_set():
        yield FindingView("backend_frozen", f"It is frozen: {reason}", FIX_FROZEN, name)
    elif is_down and reason == backend.standing.reason:
        yield FindingView("backend_failing", f"It is left out: {reason}", FIX_FAILING, name)
    elif is_down and not backend.draining:
        yield FindingView("backend_down", f"It is down: {reason}", FIX_DOWN, name)


def store_advice(store: CheckpointStore, name: str, now: float) -> Iterator[FindingView]:
    """Yield a finding for each way in which the store holds back on the named backend."""
    backend = store.backends[name]
    if backend.capabilities.other_folder:
        title = f"Its files are not thinned or deleted: {OTHER_FOLDER}"
        yield FindingView("store_limited", title, FIX_OTHER_FOLDER, name)
    if store.paused:
        title = "Saves are paused: the folder's disk or the host's memory is nearly full"
        yield FindingView("store_limited", title, FIX_PAUSED_SAVES, name)
    _, scarcity = store.allowance(backend, now)
    if scarcity > 1:
        limit = _describe_write_limit(store.limits.writes)
        title = f"The write limit of {limit} binds, so only the best saves are made"
        yield FindingView("write_limit", title, FIX_WRITE_LIMIT, name)


def _describe_write_limit(hourly_bytes: float | None) -> str:
    if hourly_bytes is None:
        return f"{DAILY_BYTES / 1e9:,.0f} GB a day"
    return f"{hourly_bytes / 1e9:,.3g} GB an hour"


def engine_advice(
    backend: Backend, settings: Settings, why_no_saves: str | None, *, lacks_counts: bool
) -> Iterator[FindingView]:
    """Yield a finding for each change to a backend's engine that would help.

    `why_no_saves` is the reason why it saves no checkpoints, if there is one. `lacks_counts` says
    that its answers do not count the cached tokens.
    """
    if not backend.answered:
        return
    engine = backend.engine
    name = backend.name
    if why_no_saves:
        fix = FIX_FAILING_SAVES
        if lacks_folder(why_no_saves):
            fix = FIX_NO_FOLDER
        elif "sliding-window" in why_no_saves:
            fix = FIX_WINDOW
        elif "/completion" in why_no_saves or "trial prompt" in why_no_saves:
            fix = FIX_UNFIT_ENGINE  # a trial failed before it came to any file
        yield FindingView("engine_flag", f"It saves no checkpoints: {why_no_saves}", fix, name)
    for title, fix in engine.advice(lacks_counts):
        yield FindingView("engine_flag", title, fix, name)
    if len(settings.tenants) > 1:
        separates_tenants = engine.salts or engine.isolates_slots
        if not separates_tenants and not backend.settings.tenants:
            title = "It has no cache_salt, so it serves one tenant"
            yield FindingView("cannot_salt", title, WAY_OUT, name)
