"""Detect llama.cpp, build its mirror, and read and add its request fields."""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from yarl import URL

from milepost.config.errors import ConfigError
from milepost.config.kinds import BOOLEAN, FRACTION, integer
from milepost.config.option import setting
from milepost.core.entry import MemoryType
from milepost.core.errors import Advice, ProxyError, quoted
from milepost.core.plan import Thinned
from milepost.core.prompt import Prompt
from milepost.core.protocols import Keep, Mirror
from milepost.core.request import SLOTS, Candidate, RoutingRequest
from milepost.core.slot_files import Capabilities
from milepost.engines.base import Activity, BackendInfo, Card, Engine, Fields, Prefilled, owned_by, whole_number
from milepost.engines.client import NotLoaded
from milepost.engines.launch import Command
from milepost.engines.llamacpp import cuts, isolation, priming, router, slot_file
from milepost.engines.llamacpp.driver import LlamaDriver, instance_of
from milepost.engines.llamacpp.estimator import ConfigEstimator
from milepost.engines.llamacpp.guesses import guesses
from milepost.engines.llamacpp.launch import LlamaLauncher
from milepost.engines.llamacpp.model_files import PROGRAM
from milepost.engines.llamacpp.older_builds import OlderBuildMirror
from milepost.engines.llamacpp.probe import LlamaProbe
from milepost.engines.llamacpp.routes import EMBEDDING_ROUTES, ROUTES
from milepost.engines.llamacpp.rules import CACHE_PROMPT, ID_SLOT, LAST_TOKENS, SlotRules, may_name_slot
from milepost.engines.local_process import find_process
from milepost.engines.memory_type import MemoryTypeEstimator

if TYPE_CHECKING:
    from milepost.store.file_format import FileFormat

MOST_SLOTS = 256
WRAPPING_DIALECTS = ("messages", "responses")
_PROCESSING = re.compile(r"^llamacpp:requests_processing (\d{1,9})", re.MULTILINE)
_SLOT_COUNTERS = ("id_task", "n_prompt_tokens", "n_prompt_tokens_processed", "next_token")


@dataclass(frozen=True, slots=True)
class LlamaOptions:
    """Each has the name of a `llama-server` flag. The server does not report these, so repeat any that you set."""

    cache_ram: int | None = setting(
        None, integer(-1), "The prompt cache in MiB; `0` is off and `-1` unlimited.", unset="unknown"
    )
    kv_unified: bool | None = setting(
        None, BOOLEAN, "Whether the slots share one KV pool, as they do unless `-np` is given.", unset="unknown"
    )
    cache_idle_slots: bool = setting(True, BOOLEAN, "Whether idle slots go to the prompt cache when a task starts.")
    ctx_checkpoints: int = setting(32, integer(0), "Checkpoints a slot.")
    checkpoint_min_step: int = setting(8192, integer(0), "The spacing of checkpoints at user messages.")
    checkpoint_every_n_tokens: int = setting(8192, integer(-1), "A flag of older builds. It is accepted, and ignored.")
    batch_size: int = setting(2048, integer(1), "The logical batch.")
    ubatch_size: int = setting(512, integer(1), "The physical batch, which places the checkpoints near a prompt's end.")
    slot_prompt_similarity: float | None = setting(
        None, FRACTION, "The share of a prompt that must match for a slot to be reused.", unset="unknown"
    )


class LlamaCpp(Engine):
    name = "llama.cpp"
    options_type = LlamaOptions
    options: LlamaOptions
    launcher = LlamaLauncher
    routes = ROUTES
    always_answers = True
    old_build = False  # its files hold no checkpoints, and Messages drops `id_slot` and `cache_prompt`
    _pool_lookup: asyncio.Task[bool | None] | None = None
    _embeds: tuple[str, bool] | None = None  # whether that instance was started for embeddings

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        return owned_by(cards, "llamacpp")

    @property
    def _command(self) -> Sequence[str]:
        """Give the command line of its process, or nothing if that is unknown."""
        if self.settings.part:
            return router.command_line(self.info.cards[0]) if self.info.cards else ()
        return self.settings.command

    @property
    def _address(self) -> tuple[str, int]:
        url = URL(self.settings.url)
        return url.host or "", url.port or 0

    @property
    def _waits_for_batch(self) -> bool:
        """Tell whether it is ik_llama.cpp, where each call to /health or /slots holds a thread until the batch ends."""
        return {"system_prompt", "model_name"} <= self.info.props.keys()

    async def check_health(self) -> None:
        if not self._waits_for_batch:
            await super().check_health()

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        if self.settings.part:
            return await self._describe_model([card for card in cards if card["id"] == self.settings.part])
        props = (await self.client.call("/props")).fields
        self.swaps_models = props.get("role") == "router"
        self.takes_any_name = not self.swaps_models
        if self.swaps_models:
            self.resumable_streams = True
            return router.describe_router(cards, props)
        if instance_of(props) != self.info.instance and self.options.kv_unified is None:
            self._pool_lookup = asyncio.create_task(asyncio.to_thread(self._read_pool_flag))  # no probe waits for it
        return await self._describe_process(cards, props)

    def _shares_pool(self) -> bool | None:
        """Tell whether its flags give the slots one KV pool, or return None if they are not known."""
        if self._pool_lookup and self._pool_lookup.done() and not self._pool_lookup.cancelled():
            return self._pool_lookup.result()
        return self.options.kv_unified

    def _read_pool_flag(self) -> bool | None:
        """Tell whether the slots share one KV pool, if the process is on this machine. No route says. It blocks."""
        if (process := find_process(PROGRAM, *self._address)) is None:
            return None
        unified: bool | None = _options_of(process.arguments, process.environ).get("kv_unified")
        return unified

    async def _describe_model(self, cards: Sequence[Card]) -> BackendInfo:
        """Describe one of a router's models. While it is unloaded, what was last found of it stands."""
        self.client.model, self.swaps_models, info = self.settings.part, True, None
        if cards and router.is_loaded(cards[0]):
            with suppress(NotLoaded):
                info = await self._describe_process(cards, (await self.client.call("/props")).fields)
        if info is None:
            self.isolates_slots, unloaded = None, frozenset([self.settings.part])
            return replace(self.info, cards=cards, instance="", asleep=False, unused=False, unloaded=unloaded)
        told = {name: given for name, given in self.settings.options.items() if hasattr(self.options, name)}
        self.options = LlamaOptions(**router.options_in(router.command_line(cards[0])) | told)
        return replace(info, model=f"{info.model} {self.options}")

    async def _describe_process(self, cards: Sequence[Card], props: Fields) -> BackendInfo | None:
        n_slots = whole_number(props, "total_slots")
        if not n_slots or n_slots > MOST_SLOTS:
            return None  # it wants a key that Milepost lacks
        self.old_build = "model_ftype" not in props  # build_info is no guide
        self.resumable_streams = self.prefills_tokens = not self.old_build
        unused = await self._is_unused(props)
        if self.old_build:
            self.isolates_slots = False
        elif instance_of(props) != self.info.instance:
            self.isolates_slots = None
        context = whole_number(props, "default_generation_settings", "n_ctx")
        shape = [card.get("meta") for card in cards]
        return BackendInfo(
            cards,
            n_slots,
            context,
            model=repr((props.get("model_path"), shape, props.get("build_info"), n_slots, context)),
            instance=instance_of(props),
            asleep=props.get("is_sleeping") is True,
            unused=unused,
            props=props,
        )

    async def _is_unused(self, props: Fields) -> bool | None:
        """Tell whether a new process has run no task yet. It is asked once, since /slots keeps it from sleeping."""
        if self.old_build or props.get("endpoint_slots") is not True:
            return None
        if instance_of(props) == self.info.instance or props.get("is_sleeping"):
            return False
        slots = (await self.client.call("/slots")).body
        return isinstance(slots, list) and all(isinstance(slot, dict) and "id_task" not in slot for slot in slots)

    async def load_model(self, part: str, *, insist: bool) -> None:
        """Read the model's /props. The router queues that as it would a request, until the model is loaded."""
        query = {"model": part} | ({"autoload": "true"} if insist else {})
        answer = await self.client.call(f"/props?{urlencode(query)}")
        if answer.status != 200:
            error = answer.body.get("error") if isinstance(answer.body, dict) else None
            reason = error.get("message") if isinstance(error, dict) else answer.status
            raise ProxyError(answer.status, "model_not_loaded", f"The router did not load {quoted(part)}: {reason}.")

    async def may_take(self, name: str, path: str) -> bool:
        """Keep embeddings and text apart. No read shows which it was started for, so it is asked to embed nothing."""
        if not self.takes_any_name:
            return False
        if self._embeds is None or self._embeds[0] != self.info.instance:
            self._embeds = self.info.instance, (await self.client.call("/embeddings", {})).status == 400
        return self._embeds[1] == (path in EMBEDDING_ROUTES)

    async def activity(self) -> Activity:
        """Read /slots, or else /metrics. Both come from the loop that does the work, so "idle" can be believed."""
        if self._waits_for_batch:
            return Activity()
        answer = await self.client.call("/slots")
        if answer.status == 200 and isinstance(answer.body, list):
            busy = [slot for slot in answer.body if isinstance(slot, dict) and slot.get("is_processing")]
            counters = hash(repr([[slot.get(name) for name in _SLOT_COUNTERS] for slot in busy]))
            if not busy:
                return Activity(working=False)
            return Activity(True, counters, generating=all(map(_is_generating, busy)))
        found = _PROCESSING.search((await self.client.call("/metrics")).text)
        return Activity(int(found[1]) > 0) if found else Activity()

    def activity_when_mute(self) -> Activity:
        """Take it for stuck, but for an older build, which answers between batches, and one that is waking."""
        return Activity() if self.old_build or self.info.asleep else Activity(working=False)

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        if (
            self.settings.part in self.info.unloaded and "--slot-save-path" not in self._command
        ):  # a loaded one is asked
            yield Advice("Its conversations cannot outlast a swap", "Start the router with --slot-save-path DIR.")
        if self.old_build:
            title = "It is an older build, whose slot files hold no checkpoints and which a repeated prompt can abort"
            yield Advice(title, "Upgrade llama.cpp to a build of November 2026 or later.")

    def mirror(self, max_entries: int) -> Mirror:
        # A slot keeps one micro-batch more than the window, and can rewind by that much.
        memory_type = MemoryTypeEstimator.of(self.settings, MemoryType("window", self.options.ubatch_size))
        n_slots = self.info.n_slots or 1
        rules = guesses(self.options, n_slots, self.info.context)
        if self.old_build:
            return OlderBuildMirror(n_slots, rules, memory_type, self._shares_pool)
        return ConfigEstimator(n_slots, rules, memory_type, self._shares_pool, self._direct_rules(n_slots))

    def _direct_rules(self, n_slots: int) -> SlotRules | None:
        """Return the rules under the user's own command, or None unless Milepost started the engine and sees it all."""
        if not self.settings.command:
            return None
        own = _options_of(self.settings.command, os.environ)
        if "cache_ram" not in own:  # presets may give each model another
            return None
        return guesses(LlamaOptions(**own), n_slots, self.info.context)[0]

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        own, found = native_fields(fields, dialect), dict[str, object]()
        slot = own.get("id_slot")
        if type(slot) is int and slot >= 0:
            found[ID_SLOT] = slot
        elif "id_slot" in own or own.get("n") not in (None, 1) or own.get("n_cmpl") not in (None, 1):
            found[ID_SLOT] = None  # several completions take several slots, which one hint cannot name
        completions = own.get("n_cmpl", own.get("n"))
        if type(completions) is int and 1 < completions <= (self.info.n_slots or 1):
            found[SLOTS] = completions
        if own.get("cache_prompt") is False:
            found[CACHE_PROMPT] = False
        if own.get("return_progress") is True:  # it would see none during its cuts, so it gets no cuts
            found["return_progress"] = True
        return found

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        return {"id_slot": candidate.hint} if candidate.hint is not None and may_name_slot(request) else {}

    async def may_isolate_slots(self) -> bool:
        instance = self.info.instance
        has_prompt_cache = bool(self.options.cache_ram)
        if not has_prompt_cache and await self.driver().can_save():
            return True
        self._settle_isolation(instance, False)
        return False

    async def test_isolation(self, slot: int) -> None:
        instance = self.info.instance
        passed = await isolation.slots_stand_alone(self.driver(), slot)
        if await self.driver().instance() == instance:  # a restart would have passed for a lack of cache
            self._settle_isolation(instance, passed)

    def _settle_isolation(self, instance: str, isolates: bool) -> None:
        if instance == self.info.instance:
            self.isolates_slots = isolates

    def slot_fields(self, fields: Fields, slot: int, *, reuses: bool) -> Fields:
        forced: dict[str, object] = {"id_slot": slot}
        if not reuses:
            forced["cache_prompt"] = False
        own = fields.get("extra_params")  # on Messages and Responses these beat the others
        return {**forced, "extra_params": {**(own if isinstance(own, dict) else {}), **forced}}

    def primer(self, fields: Fields, dialect: str) -> Fields | None:
        return priming.tools_alone(fields) if dialect == "messages" else None

    async def prime(self, fields: Fields, slot: int | None) -> Callable[[bytes], bytes] | None:
        return await priming.prime(self.driver(), fields, slot)

    async def prefill_tokens(self, slot: int, ids: Sequence[int]) -> Prefilled:
        return await self.driver().prefill(slot, ids)

    async def prefill_cuts(
        self, slot: int, ids: Sequence[int], lengths: Sequence[int]
    ) -> Callable[[bytes], bytes] | None:
        return await cuts.prefill_cuts(self.driver(), slot, ids, lengths)

    def driver(self, fields: Fields | None = None, dialect: str = "") -> LlamaDriver:
        return LlamaDriver(self.client, native_fields(fields or {}, dialect).get("lora"))

    def slot_probe(self) -> LlamaProbe:
        options, address = self.options, self._address
        if self.settings.part:
            address = router.address(self.info.cards[0], address[0]) if self.info.cards else ("", 0)
        tail = min(options.batch_size, options.ubatch_size + LAST_TOKENS)
        flags = Capabilities(max_checkpoints=options.ctx_checkpoints, tail=tail)
        return LlamaProbe(self.driver(), self.info, address, flags)

    @classmethod
    def file_format(cls) -> "FileFormat":
        from milepost.engines.llamacpp.slot_format import LlamaFormat  # it loads NumPy

        return LlamaFormat()

    def thin_file(self, path: Path, keep: Keep) -> Thinned | None:
        return slot_file.thin(path, keep)


def _options_of(words: Sequence[str], environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the options that a command line gives the engine, or none if its config cannot be read."""
    with suppress(ConfigError, OSError):
        launcher = LlamaLauncher(Command(words, 1, environ))
        launcher.sees_all_flags = True
        return launcher.options(LlamaOptions)
    return {}


def _is_generating(slot: Fields) -> bool:
    """Tell whether a slot in /slots has finished its prefill."""
    progress = slot.get("next_token")
    return isinstance(progress, list) and any(whole_number(entry, "n_decoded") for entry in progress)


def native_fields(fields: Fields, dialect: str) -> Fields:
    """Give the fields that the server takes for its own, such as `id_slot` and `lora`.

    Messages and Responses take them in `extra_params`. Messages passes on no other from the top but `id_slot`.
    """
    extra = fields.get("extra_params")
    if dialect == "messages":
        fields = {"id_slot": fields["id_slot"]} if "id_slot" in fields else {}
    return {**fields, **extra} if dialect in WRAPPING_DIALECTS and isinstance(extra, dict) else fields
