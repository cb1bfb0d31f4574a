"""Engine flags that would help, from what a backend has shown. The doctor and the findings share these."""

from collections.abc import Iterator

from milepost.admin.schemas import FindingView
from milepost.config import Settings
from milepost.engines.backend import Backend

SAVES = ("llama.cpp", "strata")
EVENTS = {
    "vllm": """--kv-events-config '{"enable_kv_cache_events": true, "endpoint": "tcp://*:5557"}'""",
    "sglang": """--kv-events-config '{"publisher": "zmq", "endpoint": "tcp://*:5557"}'""",
}
COUNTS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}


def advice(backend: Backend, settings: Settings, unable: str | None, uncounted: bool) -> Iterator[FindingView]:
    """`unable` is why it saves no checkpoints, and `uncounted` says that its answers lack a count of reuse."""
    if backend.engine is None or backend.description is None:
        return
    engine, name = backend.engine.name, backend.name
    if unable and engine in SAVES:
        fix = "Start it with --slot-save-path DIR, one writable folder for all servers of a model."
        yield FindingView("engine_flag", f"It saves no checkpoints: {unable}", fix, name)
    if uncounted and engine in COUNTS:
        yield FindingView("engine_flag", "It does not report reuse", f"Start it with {COUNTS[engine]}.", name)
    if engine in EVENTS and backend.description.events is None and backend.settings.kv_events:
        fix = f"Start it with {EVENTS[engine]}, and set kv-events-port = 5557 in its [[backend]] table."
        yield FindingView("engine_flag", "It publishes no KV events, so its cache is estimated", fix, name)
    if settings.tenants and not backend.salts:
        fix = "Give each tenant its own servers, or use vLLM or SGLang."
        yield FindingView("cannot_salt", "It cannot keep tenants' caches apart", fix, name)
