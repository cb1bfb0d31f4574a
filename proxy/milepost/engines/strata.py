"""Strata."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from milepost.cache.chain_mirror import NO_CHECKPOINTS, ChainMirror, ChainRules, Parking
from milepost.cache.mirror import Ask, Mirror
from milepost.config import BackendSettings
from milepost.core.compat import Capabilities, CompatGroup, Weights, group_id
from milepost.core.file_sizes import FileSizes
from milepost.core.prompt import Prompt
from milepost.core.retention import Retention
from milepost.engines.engine import Card, Description, Hinting, whole_number
from milepost.engines.link import Link
from milepost.engines.llamacpp.routes import public_props
from milepost.engines.routes import ASSET_FOLDERS, Read, Routes
from milepost.engines.slot_routes import SlotRoutes

PATHS = frozenset({"/v1/chat/completions", "/v1/messages", "/v1/responses"})
CHARACTERS_PER_TOKEN = 4
MOST_SLOTS = 256
LARGEST_FILES = FileSizes(base=256 * 1024**2, per_token=32 * 1024)  # until measured; about twice the published size
NO_SAVE_PATH = "it does not save its slot; start it with --slot-save-path and without --batch"


class StrataDriver(SlotRoutes):
    async def instance(self) -> str:
        return str((await self.call("/v1/status")).fields.get("started", ""))


class Strata:
    name = "strata"
    routes = Routes(reads={"/props": Read(public_props)}, pages=ASSET_FOLDERS)

    async def describe(self, link: Link, settings: BackendSettings, cards: Sequence[Card]) -> Description | None:
        if settings.engine == "auto" and not any("status" in card and "owned_by" not in card for card in cards):
            return None
        status = (await link.call("/v1/status")).fields
        if settings.engine == "auto" and status.get("service") != "strata":
            return None
        context = whole_number(status, "cache_max_tokens") or None
        return Description(
            [card for card in cards if "alias_of" not in card],  # an alias shares its model's cache
            min(settings.slots or whole_number(status, "concurrency", "serving") or 1, MOST_SLOTS),
            context,
            model=repr((status.get("model"), status.get("engine"), context)),
            instance=str(status.get("started", "")),
            asleep=status.get("loaded") is False,
            paths=PATHS,
        )

    def mirror(self, settings: BackendSettings, description: Description, most_entries: int) -> Mirror:
        # With --batch each slot keeps a conversation, much as parking does, and none can be saved.
        more_slots = (description.slots or 1) - 1
        parked = settings.conversation_cache_slots if settings.conversation_cache_mib else 0
        parking = Parking(parked + more_slots, settings.conversation_cache_min_tokens)
        rules = ChainRules(settings.prompt_cache_root, settings.prefill, parking, steerable=not more_slots)
        retention = Retention(settings.prompt_cache_policy, settings.prompt_cache, settings.prompt_cache_every)
        return ChainMirror(retention, settings.prompt_cache_tail, rules)

    def hint_fields(self, hinting: Hinting) -> Mapping[str, Any]:
        hint, ask = hinting.offer.hint, hinting.demand.ask
        if hint is None or ask is None:
            return {}
        if hint == NO_CHECKPOINTS:
            return {"strata_checkpoint": False}
        index = _message_at(hint, ask, hinting.fields)
        return {"strata_prefix": {"tokens": hint} if index is None else {"messages": index}}

    def driver(self, link: Link) -> StrataDriver:
        return StrataDriver(link)

    async def probe_capabilities(
        self,
        link: Link,
        settings: BackendSettings,
        description: Description,
        groups: Sequence[CompatGroup],
        founder: str,
    ) -> tuple[Capabilities, CompatGroup | None]:
        """Give it a group of its own, since a trial save needs a trial prompt, which would destroy the live history.

        The engine itself refuses a file from other weights or settings.
        """
        found = Capabilities(description.instance, description.model, description.context)
        if not await self.driver(link).can_save():
            return replace(found, reason=NO_SAVE_PATH), None
        weights, name = Weights(description.model), settings.name
        own = next((group for group in groups if name in group.members and group.weights.match(weights)), None)
        group = own or CompatGroup(group_id(weights, founder, {each.id for each in groups}), weights, LARGEST_FILES)
        return replace(found, group=group.id, resumes="end"), group


def client_pin(fields: Mapping[str, Any], prompt: Prompt) -> int | None:
    """About where the client's own `strata_prefix` falls."""
    spec, starts = fields.get("strata_prefix"), _message_starts(fields, prompt)
    if (index := whole_number(spec, "messages")) is not None:
        return starts[index] if index < len(starts) else None
    if (index := whole_number(spec, "message")) is not None and index < len(starts):
        return starts[index] + (whole_number(spec, "chars") or 0) // CHARACTERS_PER_TOKEN
    return whole_number(spec, "tokens")


def _message_at(position: int, ask: Ask, fields: Mapping[str, Any]) -> int | None:
    """The engine counts messages after it has converted other dialects, and added one for a response format."""
    starts = _message_starts(fields, ask.prompt)
    if ask.route != "chat" or fields.get("response_format") or position not in starts:
        return None
    return starts.index(position)


def _message_starts(fields: Mapping[str, Any], prompt: Prompt) -> list[int]:
    """Empty unless each message is one turn of the prompt: a template may join several."""
    messages = fields.get("messages")
    count = len(messages) if isinstance(messages, list) else 0
    starts = [0, *prompt.boundaries][:-1]  # the last is the reply's
    return starts[-count:] if count and len(starts) in (count, count + 1) else []
