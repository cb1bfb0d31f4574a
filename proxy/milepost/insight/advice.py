"""Put the causes and patterns of misses in an operator's words, with the fixes that apply.

A miss's *kind* is its pattern, or its cause where the fault is not the prompt's. Each kind has a
title and a general fix. Some also have fixes that name a flag, and these are given only where that
flag would help the backend as it was started.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from milepost.core.errors import Advice
from milepost.insight.causes import Diagnosis

# By kind.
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
# By kind, the fix where no flag would help.
GENERAL_FIXES: Mapping[str, str] = {
    "attribution_line": "Set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in Claude Code.",
    "date_line": (
        "Have the client fix the date for the whole conversation, "
        "or send it in the latest user message."
    ),
    "unstable_system_prompt": (
        "Keep the system prompt the same from turn to turn; "
        "put memories and retrieved text in the latest message."
    ),
    "tools_reordered": "Have the client send its tools in one order.",
    "tools_removed": (
        "Keep sending every tool, and restrict them with tool_choice or the client's permissions."
    ),
    "tools_changed": "Connect every tool before the conversation starts.",
    "options_changed": (
        "Keep chat_template_kwargs and reasoning_effort the same for a whole conversation."
    ),
    "system_hoisted": (
        "Stop the client adding them (Claude Code: CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off), "
        "or use a chat template that leaves them in place."
    ),
    "reasoning_dropped": "Use a chat template that keeps earlier reasoning, or turn reasoning off.",
    "no_checkpoint": (
        "This model cannot rewind, "
        "so have the client add to its history and leave earlier turns alone."
    ),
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
# By engine, how to give it a larger cache.
LARGER_CACHE = {
    "vllm": (
        "Give vLLM a larger KV cache, with --gpu-memory-utilization or --kv-cache-memory-bytes."
    ),
    "sglang": "Give SGLang a larger KV cache, with --mem-fraction-static.",
}
UNLIMITED_CACHE_RAM = -1  # llama.cpp's --cache-ram


@dataclass(frozen=True, slots=True)
class Setup:
    """How Milepost and one backend were started, as far as that decides which advice applies."""

    # The backend.
    engine: str = ""
    options: Mapping[str, object] = field(default_factory=dict)  # its flags; None for unknown ones
    template: str = ""  # its chat template; empty if the engine does not show it
    has_slots: bool = False  # so the store could serve it
    can_save: bool = False  # it is known to have a folder for slot files
    # Milepost.
    store: bool = False  # --steer store
    thins: bool = False  # the store's folder is mounted, so --prompt-cache and its policy apply
    has_ram_tier: bool = False  # in place of the engine's prompt cache
    policy: str = ""  # --prompt-cache-policy
    strategy: str = ""  # --strategy
    repairs: Collection[str] = ()  # each --repair


def kind_of(diagnosis: Diagnosis) -> str | None:
    """Return a miss's kind, which is a key of `TITLES`, or None if there is no advice for it."""
    kind = diagnosis.pattern or diagnosis.cause
    if kind in TITLES:
        return kind
    return None


def advice_for(kind: str, setup: Setup) -> Advice:
    """Return the title of a kind of miss, with the flags that would help or else a general fix."""
    flag_fixes = ""
    if kind in _FLAG_FIXES:
        flag_fixes = " ".join(_FLAG_FIXES[kind](setup))
    return Advice(TITLES[kind], flag_fixes or GENERAL_FIXES[kind])


def lacks_folder(reason: str) -> bool:
    """Tell whether an engine saves nothing because it was started without --slot-save-path.

    `reason` is why it saves nothing, in the words of a probe or of the doctor.
    """
    return "start it with --slot-save-path" in reason or "has no folder" in reason


def sentence(diagnosis: Diagnosis) -> str | None:
    """Explain one miss in a sentence, or return None for a hit."""
    again = f"{diagnosis.lost:,} tokens were read again"
    culprit = diagnosis.culprit
    pattern = ""
    if diagnosis.pattern:
        pattern = f" ({diagnosis.pattern.replace('_', ' ')})"
    place = "this point"
    if diagnosis.part:
        place = f"the change in {diagnosis.part}"
    evictor = "Other requests"
    if culprit:
        evictor = f"Request {culprit}"

    by_cause = {
        "new_conversation": "This conversation had not been seen before.",
        "prompt_changed": f"The prompt changed at {diagnosis.part}{pattern}, so {again}.",
        "no_checkpoint": f"No checkpoint was kept close before {place}, so {again}.",
        "evicted": f"{evictor} pushed this conversation out, so {again}.",
        "backend_restarted": f"Backend {culprit} had lost its cache, so {again}.",
        "moved_for_load": f"Backend {culprit} was busy or out of service, so {again} elsewhere.",
        "unknown": (
            f"The backend no longer had this conversation, so {again}; "
            "another client may be using it."
        ),
    }
    return by_cause.get(diagnosis.cause or "")


def _fix_attribution_line(setup: Setup) -> Iterator[str]:
    if "attribution-line" not in setup.repairs:
        yield (
            "Start Milepost with --repair attribution-line, "
            "or set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in Claude Code."
        )


def _fix_tools_reordered(setup: Setup) -> Iterator[str]:
    if "tool-order" not in setup.repairs:
        yield "Start Milepost with --repair tool-order."


def _fix_reasoning_dropped(setup: Setup) -> Iterator[str]:
    """Name the first variable for keeping reasoning that the backend's template has."""
    for name, value in KEEPS_REASONING.items():
        if name in setup.template:
            yield f'Send "chat_template_kwargs": {{"{name}": {value}}}, and return the reasoning.'
            return


def _start_store(setup: Setup) -> Iterator[str]:
    """Name whichever of the store's two flags is missing, if the store could serve the backend."""
    if not setup.has_slots:
        return
    if not setup.store and not setup.can_save:
        yield "Start the engine with --slot-save-path DIR and Milepost with --steer store."
    elif not setup.store:
        yield "Start Milepost with --steer store."
    elif not setup.can_save:
        yield "Start the engine with --slot-save-path DIR."


def _fix_no_checkpoint(setup: Setup) -> Iterator[str]:
    yield from _start_store(setup)
    store_works = setup.store and setup.can_save
    if store_works and setup.thins:
        if setup.policy == "spread":
            yield "Raise Milepost's --prompt-cache."
        else:
            yield "Raise Milepost's --prompt-cache, or use --prompt-cache-policy spread."
    if setup.options.get("ctx_checkpoints") == 0:
        yield "Start the engine with --ctx-checkpoints above 0."
    elif setup.has_ram_tier:
        return  # a shorter step would push the early checkpoints out of the engine's short list
    elif step := setup.options.get("checkpoint_min_step"):
        yield f"A --checkpoint-min-step below {step} makes the engine keep more."


def _fix_evicted(setup: Setup) -> Iterator[str]:
    yield from _start_store(setup)
    if setup.store and setup.can_save:
        yield "Raise Milepost's --prompt-cache-budget, or give the engine more slots."
    is_limited = setup.options.get("cache_ram", UNLIMITED_CACHE_RAM) != UNLIMITED_CACHE_RAM
    if is_limited and not setup.has_ram_tier:  # which that flag would turn off
        yield "A larger --cache-ram lets the engine keep more."
    if setup.engine in LARGER_CACHE:
        yield LARGER_CACHE[setup.engine]


def _fix_moved_for_load(setup: Setup) -> Iterator[str]:
    if setup.strategy != "longest-prefix":
        yield "Use --strategy longest-prefix to wait instead."
    yield from _start_store(setup)
    if setup.has_slots:
        yield "Servers of one model that save to one folder take over each other's conversations."


# By kind, the function that yields a sentence for each flag that would help a setup.
_FLAG_FIXES: Mapping[str, Callable[[Setup], Iterator[str]]] = {
    "attribution_line": _fix_attribution_line,
    "tools_reordered": _fix_tools_reordered,
    "reasoning_dropped": _fix_reasoning_dropped,
    "no_checkpoint": _fix_no_checkpoint,
    "evicted": _fix_evicted,
    "backend_restarted": _start_store,
    "moved_for_load": _fix_moved_for_load,
}
