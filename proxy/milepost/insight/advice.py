"""Causes and patterns in an operator's words, each with its fix."""

from collections.abc import Mapping

from milepost.core.errors import Advice
from milepost.insight.causes import Diagnosis

STORE = "Start the engine with --slot-save-path DIR and Milepost with --steer store."

# By pattern, or by cause where the fault is not the prompt's.
ADVICE: Mapping[str, Advice] = {
    "attribution_line": Advice(
        "The attribution line at the top of the system prompt keeps changing",
        "Start Milepost with --repair attribution-line, or set CLAUDE_CODE_ATTRIBUTION_HEADER=0 in Claude Code.",
    ),
    "date_line": Advice(
        "A date or time in the system prompt keeps changing",
        "Have the client fix the date for the whole conversation, or send it in the latest user message.",
    ),
    "unstable_system_prompt": Advice(
        "Unstable system prompt",
        "Keep the system prompt the same from turn to turn; put memories and retrieved text in the latest message.",
    ),
    "tools_reordered": Advice("Tools arrive in a different order", "Start Milepost with --repair tool-order."),
    "tools_removed": Advice(
        "Tools are removed in mid-conversation",
        "Keep sending every tool, and restrict them with tool_choice or the client's permissions.",
    ),
    "tools_changed": Advice(
        "Tools are added or edited in mid-conversation", "Connect every tool before the conversation starts."
    ),
    "options_changed": Advice(
        "Template options change in mid-conversation",
        "Keep chat_template_kwargs and reasoning_effort the same for a whole conversation.",
    ),
    "system_hoisted": Advice(
        "Later system messages are merged into the top of the prompt",
        "Stop the client adding them (Claude Code: CLAUDE_CODE_TOTAL_TOKENS_REMINDER=off), "
        "or use a chat template that leaves them in place.",
    ),
    "reasoning_dropped": Advice(
        "Earlier reasoning is dropped from the prompt",
        'Send "chat_template_kwargs": {"preserve_thinking": true}, if the template knows it, and return the reasoning.',
    ),
    "no_checkpoint": Advice(
        "Edits fall behind the engine's checkpoints",
        f"{STORE} If both are set, raise --prompt-cache or use --prompt-cache-policy spread.",
    ),
    "evicted": Advice(
        "Conversations push each other out",
        f"{STORE} If both are set, raise --prompt-cache-budget. More slots or a larger --cache-ram help too.",
    ),
    "backend_restarted": Advice("Restarts lose the cache", STORE),
    "moved_for_load": Advice(
        "Conversations leave a busy backend and are read again",
        "Use --strategy longest-prefix to wait instead, or share one --slot-save-path under --steer store.",
    ),
}


def advice_for(diagnosis: Diagnosis) -> Advice | None:
    return ADVICE.get(diagnosis.pattern or diagnosis.cause or "")


def sentence(diagnosis: Diagnosis) -> str | None:
    again, culprit = f"{diagnosis.lost:,} tokens were read again", diagnosis.culprit
    pattern = f" ({diagnosis.pattern.replace('_', ' ')})" if diagnosis.pattern else ""
    before = f"the change in {diagnosis.part}" if diagnosis.part else "this point"
    sentences = {
        "new_conversation": "This conversation had not been seen before.",
        "prompt_changed": f"The prompt changed at {diagnosis.part}{pattern}, so {again}.",
        "no_checkpoint": f"No checkpoint was kept close before {before}, so {again}.",
        "evicted": f"Request {culprit} pushed this conversation out, so {again}.",
        "backend_restarted": f"Backend {culprit} had lost its cache, so {again}.",
        "moved_for_load": f"Backend {culprit} was busy or out of service, so {again} elsewhere.",
        "unknown": f"The backend no longer had this conversation, so {again}; another client may be using it.",
    }
    return sentences.get(diagnosis.cause or "")
