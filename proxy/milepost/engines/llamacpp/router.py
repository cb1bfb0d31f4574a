"""Read what llama.cpp's router lists of its models, each of which runs as a process of its own."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from milepost.config.errors import ConfigError
from milepost.engines.base import BackendInfo, Card, whole_number
from milepost.engines.launch import Command, Flag
from milepost.engines.llamacpp import flags
from milepost.engines.local_process import own_addresses

NO_ADDRESS = ("", 0)
_LOADED_STATUSES = ("loaded", "sleeping")


def describe_router(cards: Sequence[Card], props: Mapping[str, Any]) -> BackendInfo:
    """Describe a router, whose parts are its models."""
    return BackendInfo(
        cards,
        parts=tuple(card["id"] for card in cards),
        unloaded=frozenset(card["id"] for card in cards if not is_loaded(card)),
        max_loaded=whole_number(props, "max_instances") or 0,
    )


def is_loaded(card: Card) -> bool:
    """Tell whether a model has a process, which may be asleep."""
    return _status(card).get("value") in _LOADED_STATUSES


def command_line(card: Card) -> list[str]:
    """Return a model's command line without its port, which is another at each load."""
    with_previous = pairwise(["", *_arguments(card)])
    return [word for previous, word in with_previous if "--port" not in (previous, word)]


def address(card: Card, router_host: str) -> tuple[str, int]:
    """Return where a model's own process listens, or NO_ADDRESS if that is on another machine."""
    arguments = _arguments(card)
    port = _value(arguments, flags.PORT)
    if not port.isdecimal() or not own_addresses(router_host):
        return NO_ADDRESS
    return _value(arguments, flags.HOST), int(port)


def options_in(arguments: Sequence[str]) -> dict[str, Any]:
    """Return the `LlamaOptions` that a model's command line sets, or leaves at their defaults."""
    options: dict[str, Any] = dict(flags.DEFAULTS)
    for key, flag in flags.OPTIONS.items():
        if flag.switch:
            continue
        text = _value(arguments, flag)
        with suppress(ValueError):  # the flag is absent
            if key == "slot-prompt-similarity":
                options[key] = float(text)
            else:
                options[key] = int(text)
    automatic_slots = flags.has_automatic_slots(_value(arguments, flags.PARALLEL))
    options["kv-unified"] = automatic_slots or _value(arguments, flags.KV_UNIFIED) == "true"
    options["swa-full"] = _value(arguments, flags.SWA_FULL) == "true"
    options["cache-idle-slots"] = _value(arguments, flags.CACHE_IDLE_SLOTS) != "false"
    return {key.replace("-", "_"): value for key, value in options.items()}


def _value(arguments: Sequence[str], flag: Flag) -> str:
    """Return the value that a command line gives a flag, or "" if it gives none."""
    with suppress(ConfigError):
        return Command(arguments, 0, {}).value(flag) or ""
    return ""


def _arguments(card: Card) -> list[str]:
    listed = _status(card).get("args")
    if not isinstance(listed, list):
        return []
    return [str(word) for word in listed]


def _status(card: Card) -> Mapping[str, Any]:
    status = card.get("status")
    if isinstance(status, dict):
        return status
    return {}
