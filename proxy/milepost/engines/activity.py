"""Ask an engine whether it is working, while the requests on it are silent.

| Engine | Shows |
|---|---|
| llama.cpp | Each slot's state and token counts in /slots, or else the count of busy slots in /metrics. |
| vLLM, SGLang | The requests running and waiting, which every probe reads. |
| SwiftLM, Strata | The requests in progress. |
| Ollama, mlx-lm, others | Nothing. |

Only llama.cpp's answer comes from the loop that does the work, so only it is believed when it says that it is idle.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass

from milepost.engines.backend import Backend
from milepost.engines.engine import whole_number
from milepost.engines.link import Link

# These serve HTTP apart from their computing, so no prefill keeps them from answering a probe.
ALWAYS_ANSWER = ("llama.cpp", "vllm", "sglang", "ollama")

_COUNTS = {"swiftlm": ("/health", "stats", "requests_active"), "strata": ("/v1/status", "activity", "in_flight")}
_PROCESSING = re.compile(r"^llamacpp:requests_processing (\d{1,9})", re.MULTILINE)
_SLOT_COUNTERS = ("id_task", "n_prompt_tokens", "n_prompt_tokens_processed", "next_token")


@dataclass(frozen=True, slots=True)
class Activity:
    working: bool | None = None  # None if the engine does not say
    counters: Hashable = None  # these change as the work advances, where the engine shows any


async def read_activity(backend: Backend) -> Activity:
    """Raises one of the link's NETWORK_ERRORS. It may wake the engine, so ask only one that has a request."""
    name = backend.engine.name if backend.engine else ""
    if name == "llama.cpp":
        return await _read_slots(backend.link)
    if name in _COUNTS:
        path, *fields = _COUNTS[name]
        count = whole_number((await backend.link.call(path)).fields, *fields)
    else:
        load = backend.description.load if backend.description else None
        count = load.running + load.waiting if load else None
    return Activity(working=True) if count else Activity()


def shows_slots_while_computing(backend: Backend) -> bool:
    """Tell whether /slots must answer. Older builds answer between batches, and a waking one after its load."""
    return backend.is_current_llama and not (backend.description and backend.description.asleep)


async def _read_slots(link: Link) -> Activity:
    answer = await link.call("/slots")
    if answer.status == 200 and isinstance(answer.body, list):
        busy = [slot for slot in answer.body if isinstance(slot, dict) and slot.get("is_processing")]
        counters = hash(repr([[slot.get(name) for name in _SLOT_COUNTERS] for slot in busy]))
        return Activity(bool(busy), counters if busy else None)
    if found := _PROCESSING.search((await link.call("/metrics")).text):
        return Activity(int(found[1]) > 0)
    return Activity()
