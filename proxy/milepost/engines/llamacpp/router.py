"""Read what llama.cpp's router lists of its models, each of which it runs as a process of its own."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from milepost.engines.base import BackendInfo, Card, whole_number
from milepost.engines.local_process import own_addresses

IN_MEMORY = ("loaded", "sleeping")
DEFAULTS = {"cache_ram": 8192, "slot_prompt_similarity": 0.1}  # of the flags that are otherwise guessed
# The router writes each flag under the last of its names.
NUMBERS: Mapping[str, tuple[str, Callable[[str], float]]] = {
    "--cache-ram": ("cache_ram", int),
    "--swa-checkpoints": ("ctx_checkpoints", int),
    "--checkpoint-min-step": ("checkpoint_min_step", int),
    "--checkpoint-every-n-tokens": ("checkpoint_every_n_tokens", int),
    "--batch-size": ("batch_size", int),
    "--ubatch-size": ("ubatch_size", int),
    "--slot-prompt-similarity": ("slot_prompt_similarity", float),
}


def describe_router(cards: Sequence[Card], props: Mapping[str, Any]) -> BackendInfo:
    return BackendInfo(
        cards,
        parts=tuple(card["id"] for card in cards),
        unloaded=frozenset(card["id"] for card in cards if not is_loaded(card)),
        max_loaded=whole_number(props, "max_instances") or 0,
    )


def is_loaded(card: Card) -> bool:
    return _status(card).get("value") in IN_MEMORY


def command_line(card: Card) -> list[str]:
    """Give a model's command line without its port, which is another at each load."""
    listed = _status(card).get("args")
    arguments = [str(each) for each in listed] if isinstance(listed, list) else []
    return [each for before, each in pairwise(["", *arguments]) if "--port" not in (before, each)]


def address(card: Card, router_host: str) -> tuple[str, int]:
    """Return where a model's own process listens, or nothing if the router is on another machine."""
    listed = _status(card).get("args")
    following = dict(pairwise(map(str, listed))) if isinstance(listed, list) else {}
    port = following.get("--port", "")
    if not port.isdecimal() or not own_addresses(router_host):
        return "", 0
    return following.get("--host", ""), int(port)


def options_in(arguments: Sequence[str]) -> dict[str, Any]:
    """Give the values of `LlamaOptions` that a model's command line sets, or leaves at the server's default."""
    options: dict[str, Any] = dict(DEFAULTS)
    following = dict(pairwise([*arguments, ""]))
    for flag, (name, read) in NUMBERS.items():
        with suppress(KeyError, ValueError):
            options[name] = read(following[flag])
    options["kv_unified"] = "--kv-unified" in following or following.get("--parallel", "-1").startswith("-")
    options["cache_idle_slots"] = "--no-cache-idle-slots" not in following
    return options


def _status(card: Card) -> Mapping[str, Any]:
    status = card.get("status")
    return status if isinstance(status, dict) else {}
