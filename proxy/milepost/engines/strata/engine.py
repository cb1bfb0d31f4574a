"""Detect Strata, build its mirror and word its hints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from milepost.config.kinds import BOOLEAN, POLICY, integer
from milepost.config.option import setting
from milepost.core.file_sizes import FileSizes
from milepost.core.prompt import Prompt
from milepost.core.protocols import Mirror
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.retention import Retention
from milepost.core.slot_files import Capabilities, CompatGroup, Probed, Weights, group_id
from milepost.engines.base import Activity, BackendInfo, Card, Engine, Fields, whole_number
from milepost.engines.llamacpp.routes import public_props
from milepost.engines.routes import ASSET_FOLDERS, Read, Routes
from milepost.engines.slot_routes import SlotRoutes
from milepost.engines.strata.mirror import CHECKPOINT, NO_CHECKPOINTS, PIN, ChainRules, Parking, StrataMirror

PATHS = frozenset({"/v1/chat/completions", "/v1/messages", "/v1/responses"})
CHARACTERS_PER_TOKEN = 4
MOST_SLOTS = 256
LARGEST_FILES = FileSizes(base=256 * 1024**2, per_token=32 * 1024)  # until measured; about twice the published size
NO_SAVE_PATH = "it does not save its slot; start it with --slot-save-path and without --batch"


class StrataDriver(SlotRoutes):
    async def instance(self) -> str:
        return str((await self.call("/v1/status")).fields.get("started", ""))


@dataclass(frozen=True)
class StrataOptions:
    """Repeat any of these flags that you set on the engine."""

    prompt_cache: int = setting(6, integer(0), "Checkpoints kept; `0` is off.")
    prompt_cache_every: int = setting(16384, integer(0), "The spacing of periodic checkpoints.")
    prompt_cache_root: int = setting(2048, integer(0), "The shortest system prompt that gets one; `0` takes none.")
    prompt_cache_policy: str = setting(
        "lru", POLICY, "Which stay: `lru`, `log`, or `spread` for `--prompt-cache-spread`."
    )
    prompt_cache_tail: bool = setting(False, BOOLEAN, "Whether there is an extra checkpoint near the prompt's end.")
    prefill: int = setting(2048, integer(1), "Tokens in a chunk. Periodic checkpoints fall at the ends of chunks.")
    conversation_cache_mib: int = setting(0, integer(0), "Above 0, it parks. Milepost counts slots, not bytes.")
    conversation_cache_slots: int = setting(4, integer(0, 1024), "Parked conversations.")
    conversation_cache_min_tokens: int = setting(0, integer(0), "The shortest conversation that is parked.")

    @property
    def retention(self) -> Retention:
        return Retention(self.prompt_cache_policy, self.prompt_cache, self.prompt_cache_every)


class Strata(Engine):
    name = "strata"
    options_type = StrataOptions
    options: StrataOptions
    reserves_output = True
    routes = Routes(reads={"/props": Read(public_props)}, pages=ASSET_FOLDERS)

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return any("status" in card and "owned_by" not in card for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        status = (await self.client.call("/v1/status")).fields
        if self.settings.engine == "auto" and status.get("service") != "strata":
            return None
        context = whole_number(status, "cache_max_tokens") or None
        return BackendInfo(
            [card for card in cards if "alias_of" not in card],  # an alias shares its model's cache
            min(self.settings.slots or whole_number(status, "concurrency", "serving") or 1, MOST_SLOTS),
            context,
            model=repr((status.get("model"), status.get("engine"), context)),
            instance=str(status.get("started", "")),
            asleep=status.get("loaded") is False,
            paths=PATHS,
        )

    async def activity(self) -> Activity:
        status = (await self.client.call("/v1/status")).fields
        return Activity(working=True if whole_number(status, "activity", "in_flight") else None)

    def mirror(self, max_entries: int) -> Mirror:
        # With --batch each slot keeps a conversation, much as parking does, and none can be saved.
        options, more_slots = self.options, (self.info.n_slots or 1) - 1
        parked = options.conversation_cache_slots if options.conversation_cache_mib else 0
        parking = Parking(parked + more_slots, options.conversation_cache_min_tokens)
        rules = ChainRules(options.prompt_cache_root, options.prefill, parking, steerable=not more_slots)
        return StrataMirror(options.retention, options.prompt_cache_tail, rules)

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        own: dict[str, object] = {}
        if "strata_prefix" in fields:
            own[PIN] = _client_pin(fields, prompt)
        if "strata_checkpoint" in fields:
            own[CHECKPOINT] = fields["strata_checkpoint"] is not False
        return own

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        if candidate.hint is None:
            return {}
        if candidate.hint == NO_CHECKPOINTS:
            return {"strata_checkpoint": False}
        index = _message_at(candidate.hint, request, fields)
        return {"strata_prefix": {"tokens": candidate.hint} if index is None else {"messages": index}}

    def driver(self, fields: Fields | None = None, dialect: str = "") -> StrataDriver:
        return StrataDriver(self.client)

    async def probe_capabilities(self, groups: Sequence[CompatGroup], founder: str) -> Probed:
        """Give it a group of its own, since a trial save needs a trial prompt, which would destroy the live history.

        The engine itself refuses a file from other weights or settings.
        """
        found = Capabilities(self.info.instance, self.info.model, self.info.context)
        if not await self.driver().can_save():
            return replace(found, reason=NO_SAVE_PATH), None
        weights, name = Weights(self.info.model), self.settings.name
        own = next((group for group in groups if name in group.members and group.weights.match(weights)), None)
        group = own or CompatGroup(group_id(weights, founder, {each.id for each in groups}), weights, LARGEST_FILES)
        return replace(found, group=group.id, resumes="end"), group


def _client_pin(fields: Mapping[str, Any], prompt: Prompt) -> int | None:
    """Estimate where the client's own `strata_prefix` falls."""
    spec, starts = fields.get("strata_prefix"), _message_starts(fields, prompt)
    if (index := whole_number(spec, "messages")) is not None:
        return starts[index] if index < len(starts) else None
    if (index := whole_number(spec, "message")) is not None and index < len(starts):
        return starts[index] + (whole_number(spec, "chars") or 0) // CHARACTERS_PER_TOKEN
    return whole_number(spec, "tokens")


def _message_at(position: int, request: RoutingRequest, fields: Mapping[str, Any]) -> int | None:
    """Number the message that starts there. The engine counts after converting dialects and response formats."""
    starts = _message_starts(fields, request.prompt)
    if request.dialect != "chat" or fields.get("response_format") or position not in starts:
        return None
    return starts.index(position)


def _message_starts(fields: Mapping[str, Any], prompt: Prompt) -> list[int]:
    """List where the messages start, or nothing if the template joins several into one turn."""
    messages = fields.get("messages")
    count = len(messages) if isinstance(messages, list) else 0
    starts = [0, *prompt.boundaries][:-1]  # the last is the output's
    return starts[-count:] if count and len(starts) in (count, count + 1) else []
