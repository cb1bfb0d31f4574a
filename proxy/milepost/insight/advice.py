"""Put the causes and patterns of misses in an operator's words, with the fixes that apply.

A miss's *kind* is its pattern, or its cause where the fault is not the prompt's. Each kind has a
title and a general fix. Some also have fixes that name a flag, and these are given only where that
flag would help the backend as it was started. Each engine words the fixes for its own flags.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from milepost.core.errors import Advice
from milepost.insight.causes import Detail, Diagnosis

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
# For a model that cannot rewind, where a client rewrites the end of its history as Aider does.
FIX_REWRITTEN_END = (
    "The client rewrites its latest messages at each turn, and this model cannot rewind. "
    "Have it add to its history instead, or keep less text after that: in Aider, /drop the files "
    "that you no longer need."
)


@dataclass(frozen=True, slots=True)
class Setup:
    """What decides which advice applies: how Milepost and a backend were started, and the miss."""

    # The backend.
    engine_fixes: Sequence[str] = ()  # its own flags that would help against the kind of miss
    template: str = ""  # its chat template; empty if the engine does not show it
    has_slots: bool = False  # so the store could serve it
    can_save: bool = False  # it is known to have a folder for slot files
    # Milepost.
    store: bool = False  # --steer store
    thins: bool = False  # the store's folder is mounted, so --prompt-cache and its policy apply
    has_ram_tier: bool = False  # so Milepost places checkpoints where a client will branch
    policy: str = ""  # --prompt-cache-policy
    strategy: str = ""  # --strategy
    repairs: Collection[str] = ()  # each --repair
    # The miss.
    detail: Detail | None = None


def kind_of(diagnosis: Diagnosis) -> str | None:
    """Return a miss's kind, which is a key of `TITLES`, or None if there is no advice for it."""
    if diagnosis.detail in ("drained", "flags_changed"):  # the operator meant to do that
        return None
    kind = diagnosis.pattern or diagnosis.cause
    if kind in TITLES:
        return kind
    return None


def advice_for(kind: str, setup: Setup) -> Advice:
    """Return the title of a kind of miss, with the flags that would help or else a general fix."""
    flag_fixes: list[str] = []
    if kind in _FLAG_FIXES:
        flag_fixes += _FLAG_FIXES[kind](setup)
    flag_fixes += setup.engine_fixes
    return Advice(TITLES[kind], " ".join(flag_fixes) or GENERAL_FIXES[kind])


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

    if diagnosis.detail == "drained":
        return f"Backend {culprit} had been drained or removed, so {again} elsewhere."
    if diagnosis.detail == "flags_changed":
        return f"Backend {culprit} was restarted with a change to {diagnosis.part}, so {again}."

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


def _fix_system_prompt(setup: Setup) -> Iterator[str]:
    """Name the repair, which works only for a client that sends its whole history back."""
    if "system-prompt" not in setup.repairs and setup.detail != "no_history":
        yield (
            "Start Milepost with --repair system-prompt, which moves a few changed lines into the "
            "newest message, or have the client put them there."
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
    if setup.detail == "just_prefilled":  # none was ever taken there, so keeping more cannot help
        yield FIX_REWRITTEN_END
        if setup.has_slots and not setup.has_ram_tier:
            yield "With its RAM tier, `milepost run` places a checkpoint before those messages."
        return
    yield from _start_store(setup)
    store_works = setup.store and setup.can_save
    if store_works and setup.thins:
        if setup.policy == "spread":
            yield "Raise Milepost's --prompt-cache."
        else:
            yield "Raise Milepost's --prompt-cache, or use --prompt-cache-policy spread."


def _fix_evicted(setup: Setup) -> Iterator[str]:
    yield from _start_store(setup)
    if setup.store and setup.can_save:
        yield "Raise Milepost's --prompt-cache-budget, or give the engine more slots."


def _fix_moved_for_load(setup: Setup) -> Iterator[str]:
    if setup.strategy != "longest-prefix":
        yield "Use --strategy longest-prefix to wait instead."
    yield from _start_store(setup)
    if setup.has_slots:
        yield "Servers of one model that save to one folder take over each other's conversations."


# By kind, the function that yields a sentence for each flag that would help a setup.
_FLAG_FIXES: Mapping[str, Callable[[Setup], Iterator[str]]] = {
    "attribution_line": _fix_attribution_line,
    "date_line": _fix_system_prompt,
    "unstable_system_prompt": _fix_system_prompt,
    "tools_reordered": _fix_tools_reordered,
    "reasoning_dropped": _fix_reasoning_dropped,
    "no_checkpoint": _fix_no_checkpoint,
    "evicted": _fix_evicted,
    "backend_restarted": _start_store,
    "moved_for_load": _fix_moved_for_load,
}
