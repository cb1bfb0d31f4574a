"""Engine flags that would help, from what a backend has shown. The doctor and the findings share these."""

from collections.abc import Iterator

from milepost.admin.schemas import FindingView
from milepost.config import Settings
from milepost.engines.backend import Backend
from milepost.gateway.probing import OTHER_FOLDER
from milepost.store.store import Store
from milepost.store.writes import DAILY_BYTES

SAVES = ("llama.cpp", "strata")
# Events hold every prompt's token ids, and whoever can reach their port can subscribe. With port 0, vLLM binds only
# VLLM_HOST_IP and says which port it took. Both engines connect, and do not bind, if the endpoint names an address.
EVENTS = {
    "vllm": "Start it with VLLM_HOST_IP=127.0.0.1 and "
    """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:0"}'. """
    "Events hold prompts' tokens, so from another host use an address that only Milepost can reach.",
    "sglang": "Its events hold prompts' tokens and go out on every interface. First close port 5557 to all but "
    """Milepost, with a firewall or a container network; then add --kv-events-config '{"publisher": "zmq"}'. """
    "Otherwise set kv-events = false in its [[backend]] table.",
}
COUNTS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}


SAME_FOLDER = "Give --checkpoint-dir the engines' --slot-save-path, or leave it out."


def store_advice(store: Store, name: str, now: float) -> Iterator[FindingView]:
    """Say where the store holds back on a backend, and why."""
    backend = store.backends[name]
    if backend.capabilities.other_folder:
        yield FindingView("store_limited", f"Its files are not thinned or deleted: {OTHER_FOLDER}", SAME_FOLDER, name)
    if store.paused:
        title = "Saves are paused: the folder's disk or the host's memory is nearly full"
        yield FindingView("store_limited", title, "Free some space, or lower --prompt-cache-budget.", name)
    if store.allowance(backend, now)[1] > 1:
        hourly = store.rules.writes
        limit = f"{DAILY_BYTES / 1e9:,.0f} GB a day" if hourly is None else f"{hourly / 1e9:,.3g} GB an hour"
        fix = "Raise --prompt-cache-writes, or put the folder in RAM and mount it with --checkpoint-dir."
        yield FindingView(
            "write_limit", f"The write limit of {limit} binds, so only the best saves are made", fix, name
        )


def advice(backend: Backend, settings: Settings, unable: str | None, uncounted: bool) -> Iterator[FindingView]:
    """`unable` is why it saves no checkpoints, and `uncounted` says that its answers lack a count of reuse."""
    if backend.engine is None or backend.description is None:
        return
    engine, name = backend.engine.name, backend.name
    if unable and engine in SAVES:
        fix = "Start it with --slot-save-path DIR, one writable folder for all servers of a model."
        yield FindingView("engine_flag", f"It saves no checkpoints: {unable}", fix, name)
    if backend.description.outdated:
        title = "It is an older build, whose slot files hold no checkpoints and which a repeated prompt can abort"
        yield FindingView("engine_flag", title, "Upgrade llama.cpp to a build of November 2026 or later.", name)
    if uncounted and engine in COUNTS:
        yield FindingView("engine_flag", "It does not report reuse", f"Start it with {COUNTS[engine]}.", name)
    if engine in EVENTS and backend.description.events is None and backend.settings.kv_events:
        yield FindingView("engine_flag", "It publishes no KV events, so its cache is estimated", EVENTS[engine], name)
    if len(settings.tenants) > 1 and not backend.salts and not backend.settings.tenants:
        shared = "tenants who share it resume only from their own slots and files"
        title = f"It has no cache_salt, so {shared if backend.is_current_llama else 'it serves one tenant'}"
        fix = "Run at least as many backends as tenants, or list who may share it under `tenants` in its table."
        yield FindingView("cannot_salt", title, fix, name)
