"""Causes and patterns in an operator's words, each with those of its fixes that apply to the backend."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from milepost.core.errors import Advice
from milepost.insight.causes import Diagnosis

# By pattern, or by cause where the fault is not the prompt's.
TITLES: Mapping[str, str] = {
    "attribution_line": "The attribution line at the top of the system prompt keeps changing",
    "date_line": "A date or time in the system prompt keeps changing",
    "unstable_system_prompt": "Unstable system prompt",
    "tools_reordered": "Tools arrive in a different order",
    "tools_removed": "Tools are removed in mid-conversation",
    "tools_changed": "Tools are added or edited in mid-conversation",
    "options_changed": "Template options change in mid-conversation",
    "system_hoisted": "Later system messages are merged into the top of the prompt",
    "reasoning_dropped": "Earlier reasoning is dropped from the prompt",
    "no_checkpoint": "Edits fall behind the engine's checkpoints",
    "evicted": "Conversations push each other out",
    "backend_restarted": "Restarts lose the cache",
    "moved_for_load": "Conversations leave a busy backend and are read again",
}
# The fix where no flag would help.
GENERAL_FIXES: Mapping[str, str] = {
    "attribution_line": "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in Claude Code.",
    "date_line": "Have the client fix the date for the whole conversation, or send it in the latest user message.",
    "unstable_system_prompt": (
        "Keep the system prompt the same from turn to turn; put memories and retrieved text in the latest message."
    ),
    "tools_reordered": "Have the client send its tools in one order.",
    "tools_removed": "Keep sending every tool, and restrict them with tool_choice or the client's permissions.",
    "tools_changed": "Connect every tool before the conversation starts.",
    "options_changed": "Keep chat_template_kwargs and reasoning_effort the same for a whole conversation.",
    "system_hoisted": (
        "Stop the client adding them (Claude Code: CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off), "
        "or use a chat template that leaves them in place."
    ),
    "reasoning_dropped": "Use a chat template that keeps earlier reasoning, or turn reasoning off.",
    "no_checkpoint": "This model cannot rewind, so have the client add to its history and leave earlier turns alone.",
    "evicted": "Add a backend, or run fewer conversations at once.",
    "backend_restarted": "The engine's log says why it restarted, slept or changed its model.",
    "moved_for_load": "Add a backend, so that fewer are busy.",
}
# The variables by which chat templates keep earlier reasoning, each with the value that does it.
KEEPS_REASONING = {
    "preserve_thinking": "true",
    "clear_thinking": "false",
    "drop_thinking": "false",
    "truncate_history_thinking": "false",
}
LARGER_CACHE = {
    "vllm": "Give vLLM a larger KV cache, with --gpu-memory-utilization or --kv-cache-memory-bytes.",
    "sglang": "Give SGLang a larger KV cache, with --mem-fraction-static.",
}


@dataclass(frozen=True, slots=True)
class Setup:
    """How Milepost and one backend were started, as far as that decides which advice applies."""

    engine: str = ""
    options: Mapping[str, object] = field(default_factory=dict)  # the engine's flags; None where one is unknown
    template: str = ""  # empty if the engine does not show it
    has_slots: bool = False  # so the store could serve it
    can_save: bool = False  # the engine is known to have a folder for slot files
    store: bool = False
    thins: bool = False  # the store's folder is mounted, so --prompt-cache and its policy take effect
    policy: str = ""
    strategy: str = ""
    repairs: Collection[str] = ()


def kind_of(diagnosis: Diagnosis) -> str | None:
    """Give the key in `TITLES` under which a miss counts, if any."""
    kind = diagnosis.pattern or diagnosis.cause
    return kind if kind in TITLES else None


def advice_for(kind: str, setup: Setup) -> Advice:
    fixes = _FIXES[kind](setup) if kind in _FIXES else ()
    return Advice(TITLES[kind], " ".join(fixes) or GENERAL_FIXES[kind])


def lacks_folder(reason: str) -> bool:
    """Tell whether the reason why an engine saves nothing, in a probe's or the doctor's words, is the missing flag."""
    return "start it with --slot-save-path" in reason or "has no folder" in reason


def sentence(diagnosis: Diagnosis) -> str | None:
    again, culprit = f"{diagnosis.lost:,} tokens were read again", diagnosis.culprit
    pattern = f" ({diagnosis.pattern.replace('_', ' ')})" if diagnosis.pattern else ""
    before = f"the change in {diagnosis.part}" if diagnosis.part else "this point"
    others = f"Request {culprit}" if culprit else "Other requests"
    sentences = {
        "new_conversation": "This conversation had not been seen before.",
        "prompt_changed": f"The prompt changed at {diagnosis.part}{pattern}, so {again}.",
        "no_checkpoint": f"No checkpoint was kept close before {before}, so {again}.",
        "evicted": f"{others} pushed this conversation out, so {again}.",
        "backend_restarted": f"Backend {culprit} had lost its cache, so {again}.",
        "moved_for_load": f"Backend {culprit} was busy or out of service, so {again} elsewhere.",
        "unknown": f"The backend no longer had this conversation, so {again}; another client may be using it.",
    }
    return sentences.get(diagnosis.cause or "")


def _attribution_line(setup: Setup) -> Iterator[str]:
    if "attribution-line" not in setup.repairs:
        yield "Start Milepost with --repair attribution-line, or set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in Claude Code."


def _tools_reordered(setup: Setup) -> Iterator[str]:
    if "tool-order" not in setup.repairs:
        yield "Start Milepost with --repair tool-order."


def _reasoning_dropped(setup: Setup) -> Iterator[str]:
    if name := next((name for name in KEEPS_REASONING if name in setup.template), None):
        yield f'Send "chat_template_kwargs": {{"{name}": {KEEPS_REASONING[name]}}}, and return the reasoning.'


def _start_store(setup: Setup) -> Iterator[str]:
    """Name whichever of the store's two flags is missing."""
    if not setup.has_slots:
        return
    if setup.store:
        if not setup.can_save:
            yield "Start the engine with --slot-save-path DIR."
    elif setup.can_save:
        yield "Start Milepost with --steer store."
    else:
        yield "Start the engine with --slot-save-path DIR and Milepost with --steer store."


def _no_checkpoint(setup: Setup) -> Iterator[str]:
    yield from _start_store(setup)
    if setup.store and setup.can_save and setup.thins:
        spread = "" if setup.policy == "spread" else ", or use --prompt-cache-policy spread"
        yield f"Raise Milepost's --prompt-cache{spread}."
    if setup.options.get("ctx_checkpoints") == 0:
        yield "Start the engine with --ctx-checkpoints above 0."
    elif step := setup.options.get("checkpoint_min_step"):
        yield f"A --checkpoint-min-step below {step} makes the engine keep more."


def _evicted(setup: Setup) -> Iterator[str]:
    yield from _start_store(setup)
    if setup.store and setup.can_save:
        yield "Raise Milepost's --prompt-cache-budget, or give the engine more slots."
    if "cache_ram" in setup.options and setup.options["cache_ram"] != -1:
        yield "A larger --cache-ram lets the engine keep more."
    if setup.engine in LARGER_CACHE:
        yield LARGER_CACHE[setup.engine]


def _moved_for_load(setup: Setup) -> Iterator[str]:
    if setup.strategy != "longest-prefix":
        yield "Use --strategy longest-prefix to wait instead."
    yield from _start_store(setup)
    if setup.has_slots:
        yield "Servers of one model that save to one folder take over each other's conversations."


_FIXES: Mapping[str, Callable[[Setup], Iterator[str]]] = {
    "attribution_line": _attribution_line,
    "tools_reordered": _tools_reordered,
    "reasoning_dropped": _reasoning_dropped,
    "no_checkpoint": _no_checkpoint,
    "evicted": _evicted,
    "backend_restarted": _start_store,
    "moved_for_load": _moved_for_load,
}
