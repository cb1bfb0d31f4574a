"""Detect Strata, build its mirror, and put the mirror's hints into its request fields."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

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
from milepost.engines.slots.routes import SlotRoutes
from milepost.engines.strata.mirror import CHECKPOINT, NO_CHECKPOINTS, PIN, ChainRules, StrataMirror
from milepost.engines.strata.parking import Parking

PATHS = frozenset({"/v1/chat/completions", "/v1/messages", "/v1/responses"})
PAGES = re.compile(rf"{ASSET_FOLDERS.pattern}|/(web|fonts)/[\w.-]+\.(css|js|svg|woff2)", re.ASCII)
CHARACTERS_PER_TOKEN = 4
MAX_SLOTS = 256
# What slot files are taken to need until one is measured: about twice the published size.
MAX_FILE_SIZES = FileSizes(base=256 * 1024**2, per_token=32 * 1024)
NO_SAVE_PATH = "it does not save its slot; start it with --slot-save-path and without --batch"


class StrataDriver(SlotRoutes):
    """The `SlotDriver` of Strata, which saves and restores by the same routes as llama.cpp."""

    async def instance(self) -> str:
        """Name the engine's process by the time at which it started."""
        status = (await self.call("/v1/status")).fields
        return str(status.get("started", ""))


@dataclass(frozen=True)
class StrataOptions:
    """Repeat any of these flags that you set on the engine."""

    prompt_cache: int = setting(6, integer(0), "Checkpoints kept; `0` is off.")
    prompt_cache_every: int = setting(16384, integer(0), "The spacing of periodic checkpoints.")
    prompt_cache_root: int = setting(
        2048,
        integer(0),
        "The shortest system prompt that gets one; `0` takes none.",
    )
    prompt_cache_policy: str = setting(
        "lru",
        POLICY,
        "Which stay: `lru`, `log`, or `spread` for `--prompt-cache-spread`.",
    )
    prompt_cache_tail: bool = setting(
        False,
        BOOLEAN,
        "Whether there is an extra checkpoint near the prompt's end.",
    )
    prefill: int = setting(
        2048,
        integer(1),
        "Tokens in a chunk. Periodic checkpoints fall at the ends of chunks.",
    )
    conversation_cache_mib: int = setting(
        0,
        integer(0),
        "Above 0, it parks. Milepost counts slots, not bytes.",
    )
    conversation_cache_slots: int = setting(4, integer(0, 1024), "Parked conversations.")
    conversation_cache_min_tokens: int = setting(
        0,
        integer(0),
        "The shortest conversation that is parked.",
    )

    @property
    def retention(self) -> Retention:
        """Return the rules by which these options have checkpoints stay."""
        return Retention(self.prompt_cache_policy, self.prompt_cache, self.prompt_cache_every)


class Strata(Engine):
    """A Strata server."""

    name = "strata"
    options_type = StrataOptions
    options: StrataOptions
    reserves_output = True
    routes = Routes(reads={"/props": Read(public_props)}, pages=PAGES)

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether a card has a status but no owner, as Strata's do, or there is no card.

        After a crash it lists no model, until a request starts its engine again.
        """
        return not cards or any("status" in card and "owned_by" not in card for card in cards)

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Return what `/v1/status` says, or None if `/health` shows another engine."""
        health = (await self.client.call("/health")).fields
        if self.settings.engine == "auto" and health.get("service") != "strata":
            return None
        status = (await self.client.call("/v1/status")).fields
        models = [card for card in cards if "alias_of" not in card]  # an alias shares its cache
        if not models and isinstance(health.get("model"), str):
            models = [{"id": health["model"], "object": "model", "status": {"value": "unloaded"}}]
        reported_slots = whole_number(status, "concurrency", "serving") or 1
        n_slots = min(self.settings.slots or reported_slots, MAX_SLOTS)
        context = whole_number(status, "cache_max_tokens") or None
        return BackendInfo(
            models,
            n_slots,
            context,
            model=repr((status.get("model"), status.get("engine"), context)),
            instance=str(status.get("started", "")),
            asleep=status.get("loaded") is False,
            paths=PATHS,
        )

    async def activity(self) -> Activity:
        """Report it as working if it has a request in flight, and otherwise as unknown."""
        status = (await self.client.call("/v1/status")).fields
        if whole_number(status, "activity", "in_flight"):
            return Activity(working=True)
        return Activity()

    def mirror(self, max_entries: int) -> Mirror:
        """Return an empty mirror with the rules that the options give."""
        options = self.options
        # With --batch each slot keeps a conversation, much as parking does, and none can be saved.
        batch_slots = (self.info.n_slots or 1) - 1
        parking_slots = batch_slots
        if options.conversation_cache_mib:
            parking_slots += options.conversation_cache_slots
        rules = ChainRules(
            min_root_tokens=options.prompt_cache_root,
            chunk=options.prefill,
            parking=Parking(parking_slots, options.conversation_cache_min_tokens),
            steerable=not batch_slots,
        )
        return StrataMirror(options.retention, options.prompt_cache_tail, rules)

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return the client's own pin and its choice about checkpoints, where it has sent them."""
        own: dict[str, object] = {}
        if "strata_prefix" in fields:
            own[PIN] = _client_pin(fields, prompt)
        if "strata_checkpoint" in fields:
            own[CHECKPOINT] = fields["strata_checkpoint"] is not False
        return own

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        """Return the field for a hint. A pin names a message if it can, since that is exact."""
        if candidate.hint is None:
            return {}
        if candidate.hint == NO_CHECKPOINTS:
            return {"strata_checkpoint": False}
        message = _message_at(candidate.hint, request, fields)
        if message is None:
            return {"strata_prefix": {"tokens": candidate.hint}}
        return {"strata_prefix": {"messages": message}}

    def driver(self, fields: Fields | None = None, dialect: str = "") -> StrataDriver:
        """Return the way to save and restore its one slot."""
        return StrataDriver(self.client)

    async def probe_capabilities(self, groups: Sequence[CompatGroup], founder: str) -> Probed:
        """Find out whether it saves its slot, and if so give it a group of its own.

        Sharing a group would need a trial save, whose prompt would destroy the live history. The
        engine itself refuses a file from other weights or settings.
        """
        found = Capabilities(self.info.instance, self.info.model, self.info.context)
        if not await self.driver().can_save():
            return replace(found, reason=NO_SAVE_PATH), None
        group = self._own_group(groups, founder)
        return replace(found, group=group.id, resumes="end"), group

    def _own_group(self, groups: Sequence[CompatGroup], founder: str) -> CompatGroup:
        """Return the group that this backend already has for its weights, or a new one."""
        weights = Weights(self.info.model)
        for group in groups:
            if self.settings.name in group.members and group.weights.match(weights):
                return group
        taken_ids = {group.id for group in groups}
        return CompatGroup(group_id(weights, founder, taken_ids), weights, MAX_FILE_SIZES)


def _client_pin(fields: Fields, prompt: Prompt) -> int | None:
    """Estimate the position of the client's own `strata_prefix`, or return None.

    The field is `{"messages": K}`, `{"message": I, "chars": C}` or `{"tokens": T}`.
    """
    prefix = fields.get("strata_prefix")
    starts = _message_starts(fields, prompt)

    messages_before = whole_number(prefix, "messages")
    if messages_before is not None:
        if messages_before >= len(starts):
            return None
        return starts[messages_before]

    message = whole_number(prefix, "message")
    if message is not None and message < len(starts):
        characters = whole_number(prefix, "chars") or 0
        return starts[message] + characters // CHARACTERS_PER_TOKEN

    return whole_number(prefix, "tokens")


def _message_at(position: int, request: RoutingRequest, fields: Fields) -> int | None:
    """Return the index of the message that starts at a position, or None if that is unsure.

    The engine counts messages after it has converted other dialects and response formats.
    """
    is_converted = request.dialect != "chat" or fields.get("response_format")
    starts = _message_starts(fields, request.prompt)
    if is_converted or position not in starts:
        return None
    return starts.index(position)


def _message_starts(fields: Fields, prompt: Prompt) -> list[int]:
    """List where the messages start, or nothing if the template joins several into one turn."""
    messages = fields.get("messages")
    if not isinstance(messages, list) or not messages:
        return []
    turn_starts = [0, *prompt.boundaries][:-1]  # the last turn is the output
    added_turns = len(turn_starts) - len(messages)  # a template may put one of its own first
    if added_turns not in (0, 1):
        return []
    return turn_starts[added_turns:]
