"""The `Engine` for llama.cpp: describe a server, and build its mirror, driver and probe.

A backend is a single server, a *router*, or one of a router's models, which `settings.part` names.
"""

import asyncio
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlencode

from yarl import URL

from milepost.core.entry import MemoryType
from milepost.core.errors import Advice, ProxyError, quoted
from milepost.core.plan import Thinned
from milepost.core.prompt import Prompt
from milepost.core.protocols import Keep, Mirror
from milepost.core.request import Candidate, RoutingRequest
from milepost.core.slot_files import Capabilities
from milepost.engines.base import (
    Activity,
    BackendInfo,
    Card,
    Engine,
    Fields,
    LoadWish,
    Prefilled,
    owned_by,
    whole_number,
)
from milepost.engines.client import BackendClient, NotLoaded
from milepost.engines.llamacpp import cuts, isolation, priming, request_fields, router
from milepost.engines.llamacpp.activity import activity_in_metrics, activity_in_slots
from milepost.engines.llamacpp.advice import fixes_for, state_flags
from milepost.engines.llamacpp.cache.estimator import ConfigEstimator
from milepost.engines.llamacpp.cache.guesses import guesses
from milepost.engines.llamacpp.cache.older_builds import OlderBuildMirror
from milepost.engines.llamacpp.cache.rules import LAST_TOKENS, SlotRules, may_name_slot
from milepost.engines.llamacpp.driver import LlamaDriver, instance_of, is_unused_slot
from milepost.engines.llamacpp.files import slot_file
from milepost.engines.llamacpp.launch import LlamaLauncher
from milepost.engines.llamacpp.model_files import PROGRAM
from milepost.engines.llamacpp.options import LlamaOptions, options_of_command
from milepost.engines.llamacpp.probe import LlamaProbe
from milepost.engines.llamacpp.routes import EMBEDDING_ROUTES, ROUTES
from milepost.engines.llamacpp.window import WindowFlags
from milepost.engines.local_process import find_process
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator

if TYPE_CHECKING:
    from milepost.store.file_format import FileFormat

MAX_SLOTS = 256


class _Purpose(NamedTuple):
    """Whether one process was started for embeddings or for text."""

    instance: str
    embeds: bool


class LlamaCpp(Engine):
    """llama.cpp's `llama-server`, alone or in router mode."""

    name = "llama.cpp"
    options_type = LlamaOptions
    options: LlamaOptions
    launcher = LlamaLauncher
    routes = ROUTES
    always_answers = True

    # On an older build, files hold no checkpoints, and Messages drops `id_slot` and `cache_prompt`.
    old_build = False
    _pool_lookup: asyncio.Task[bool | None] | None = None  # runs `_read_pool_flag`
    _purpose: _Purpose | None = None

    # Finding and watching the server

    @classmethod
    def recognises(cls, cards: Sequence[Card]) -> bool:
        """Tell whether `GET /v1/models` names llama.cpp as a model's owner."""
        return owned_by(cards, "llamacpp")

    async def check_health(self) -> None:
        """Raise NotReady if `/health` says so. A fork where that would wait is not asked."""
        if not self._waits_for_batch:
            await super().check_health()

    async def describe(self, cards: Sequence[Card]) -> BackendInfo | None:
        """Describe a server, a router or a router's model from `/props`, which wakes nothing."""
        if self.settings.part:
            own_cards = [card for card in cards if card["id"] == self.settings.part]
            return await self._describe_model(own_cards)
        props = (await self.client.call("/props")).fields
        is_router = props.get("role") == "router"
        self.swaps_models = is_router
        self.takes_any_name = not is_router
        if is_router:
            self.resumable_streams = True
            return router.describe_router(cards, props)
        if self._is_new_process(props) and self.options.kv_unified is None:
            # In the background, so that no probe waits for it.
            self._pool_lookup = asyncio.create_task(asyncio.to_thread(self._read_pool_flag))
        return await self._describe_process(cards, props)

    async def activity(self) -> Activity:
        """Ask `/slots`, or else `/metrics`, whether the server is working.

        Both answers come from the loop that does the work, so "idle" can be believed.
        """
        if self._waits_for_batch:
            return Activity()
        slots = await self.client.call("/slots")
        if slots.status == 200 and isinstance(slots.body, list):
            return activity_in_slots(slots.body)
        metrics = await self.client.call("/metrics")
        return activity_in_metrics(metrics.text)

    def activity_when_mute(self) -> Activity:
        """Take no answer to mean stuck, since llama.cpp answers `/slots` even while it computes.

        An older build answers only between batches, and a waking server not at all. For those,
        silence means nothing.
        """
        if self.old_build or self.info.asleep:
            return Activity()
        return Activity(working=False)

    async def load_model(self, part: str, wish: LoadWish) -> None:
        """Load a router's model by asking for its `/props`, which queues as a request would."""
        query = {"model": part}
        if wish.autoload:  # it overrides a setting of the router's against loading
            query["autoload"] = "true"
        answer = await self.client.call(f"/props?{urlencode(query)}")
        if answer.status == 200:
            return
        reason: object = answer.status
        if isinstance(answer.body, dict) and isinstance(answer.body.get("error"), dict):
            reason = answer.body["error"].get("message")
        message = f"The router did not load {quoted(part)}: {reason}."
        raise ProxyError(answer.status, "model_not_loaded", message)

    async def may_take(self, name: str, path: str) -> bool:
        """Tell whether the server was started for what a path does: embeddings, or text.

        No route shows that, so each process is asked once to embed nothing. One that embeds calls
        that a bad request.
        """
        if not self.takes_any_name:
            return False
        instance = self.info.instance
        if self._purpose is None or self._purpose.instance != instance:
            answer = await self.client.call("/embeddings", {})
            self._purpose = _Purpose(instance, embeds=answer.status == 400)
        return self._purpose.embeds == (path in EMBEDDING_ROUTES)

    def advice(self, uncounted: bool) -> Iterator[Advice]:
        """Advise a folder for a router's slot files, and an upgrade for an older build."""
        is_unloaded = self.settings.part in self.info.unloaded  # a loaded model is asked instead
        if is_unloaded and "--slot-save-path" not in self._command:
            yield Advice(
                "Its conversations cannot outlast a swap",
                "Start the router with --slot-save-path DIR.",
            )
        if self._waits_for_batch:
            yield Advice(
                "It is the fork ik_llama.cpp, which picks its own slots and may not suit the store",
                "To see whether it does, run `milepost doctor --trial`.",
            )
        elif self.old_build:
            yield Advice(
                "It is an older build, whose slot files hold no checkpoints "
                "and which a repeated prompt can abort",
                "Upgrade llama.cpp to a build of November 2026 or later.",
            )

    def miss_fixes(self, kind: str, *, has_ram_tier: bool) -> Iterator[str]:
        """Yield a sentence for each flag that would help, given those that the server has."""
        return fixes_for(kind, self.options, has_ram_tier=has_ram_tier)

    def state_flags(self) -> Mapping[str, int]:
        """Return the flags of its command line that change the computed state."""
        return state_flags(self._command)

    @property
    def _command(self) -> Sequence[str]:
        """Return the command line of the server's process, or nothing if that is unknown."""
        if not self.settings.part:
            return self.settings.command
        if not self.info.cards:
            return ()
        return router.command_line(self.info.cards[0])

    @property
    def _address(self) -> tuple[str, int]:
        """Return the host and port at which the server's own process listens."""
        url = URL(self.settings.url)
        host = url.host or ""
        if not self.settings.part:
            return host, url.port or 0
        if not self.info.cards:
            return router.NO_ADDRESS
        return router.address(self.info.cards[0], host)

    @property
    def _waits_for_batch(self) -> bool:
        """Tell whether this is the fork ik_llama.cpp.

        There each call to `/health` or `/slots` holds a thread until the batch ends.
        """
        return {"system_prompt", "model_name"} <= self.info.props.keys()

    def _is_new_process(self, props: Fields) -> bool:
        return instance_of(props) != self.info.instance

    async def _describe_model(self, cards: Sequence[Card]) -> BackendInfo:
        """Describe one of a router's models. While it is unloaded, what was last found stands."""
        self.client.model = self.settings.part
        self.swaps_models = True
        info = None
        if cards and router.is_loaded(cards[0]):
            with suppress(NotLoaded):
                props = (await self.client.call("/props")).fields
                info = await self._describe_process(cards, props)
        if info is None:
            self.isolates_slots = None
            return replace(
                self.info,
                cards=cards,
                instance="",
                asleep=False,
                unused=False,
                unloaded=frozenset([self.settings.part]),
            )
        from_flags = router.options_in(router.command_line(cards[0]))
        self.options = LlamaOptions(**(from_flags | self._own_settings()))
        return replace(info, model=f"{info.model} {self.options}")

    async def _describe_process(self, cards: Sequence[Card], props: Fields) -> BackendInfo | None:
        """Describe the process that serves one model, and note what its build can do."""
        n_slots = whole_number(props, "total_slots")
        if not n_slots or n_slots > MAX_SLOTS:
            return None  # it wants a key that Milepost lacks
        self.old_build = "model_ftype" not in props  # build_info is no guide
        self.resumable_streams = not self.old_build
        self.prefills_tokens = not self.old_build
        unused = await self._is_unused(props)
        if self.old_build:
            self.isolates_slots = False
        elif self._is_new_process(props):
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
        """Tell whether a new process has run no task yet, or return None if it cannot show that.

        Each process is asked only once, since `/slots` keeps it from sleeping.
        """
        if self.old_build or props.get("endpoint_slots") is not True:
            return None
        if not self._is_new_process(props) or props.get("is_sleeping"):
            return False
        slots = (await self.client.call("/slots")).body
        return isinstance(slots, list) and all(map(is_unused_slot, slots))

    # The mirror

    def mirror(self, max_entries: int) -> Mirror:
        """Return a mirror that follows the server under each guess at its unknown flags."""
        # A slot keeps one micro-batch more than the window, and can rewind by that much.
        window = MemoryType("window", self.options.ubatch_size)
        memory_type = MemoryTypeEstimator.of(self.settings, window)
        n_slots = self.info.n_slots or 1
        rules = guesses(self.options, n_slots, self.info.context)
        if self.old_build:
            return OlderBuildMirror(n_slots, rules, memory_type, self._shares_pool)
        direct_rules = self._direct_rules(n_slots)
        return ConfigEstimator(n_slots, rules, memory_type, self._shares_pool, direct_rules)

    def _direct_rules(self, n_slots: int) -> SlotRules | None:
        """Return the rules under the user's own command, without the flags that Milepost added.

        That is None unless Milepost started the engine, and sees all of its flags.
        """
        if not self.settings.command:
            return None
        options = options_of_command(self.settings.command, os.environ)
        if "cache_ram" not in options:  # presets may give each model another
            return None
        return guesses(LlamaOptions(**options), n_slots, self.info.context)[0]

    def _shares_pool(self) -> bool | None:
        """Tell whether the flags give the slots one KV pool, or return None if they are unknown."""
        lookup = self._pool_lookup
        if lookup and lookup.done() and not lookup.cancelled():
            return lookup.result()
        return self.options.kv_unified

    def _read_pool_flag(self) -> bool | None:
        """Read `kv_unified`, which no route shows, from a process on this machine. It blocks."""
        process = find_process(PROGRAM, *self._address)
        if process is None:
            return None
        options = options_of_command(process.arguments, process.environ)
        unified: bool | None = options.get("kv_unified")
        return unified

    # Requests

    def read_fields(self, fields: Fields, dialect: str, prompt: Prompt) -> Fields:
        """Return what a client's own fields say of its slot, its completions and its reuse."""
        native = request_fields.native_fields(fields, dialect)
        return request_fields.for_mirror(native, self.info.n_slots or 1)

    def streams_client(self) -> BackendClient | None:
        """Return the client for streams. Under `milepost run` a router's models are asked directly.

        They have the private key, which the router leaves out when it looks up or stops a stream.
        """
        if not (self.swaps_models and self.settings.link):
            return super().streams_client()
        if self.settings.part and self.resumable_streams and self._address != router.NO_ADDRESS:
            return self.client.at(*self._address)
        return None

    def hint_fields(self, request: RoutingRequest, candidate: Candidate, fields: Fields) -> Fields:
        """Return the field that names the candidate's slot, unless the client's own forbid that."""
        if candidate.hint is not None and may_name_slot(request):
            return {"id_slot": candidate.hint}
        return {}

    def primer(self, fields: Fields, dialect: str) -> Fields | None:
        """Return a Messages request cut after its tools; see `priming`."""
        if dialect != "messages":
            return None
        return priming.tools_alone(fields)

    async def prime(self, fields: Fields, slot: int | None) -> Callable[[bytes], bytes] | None:
        """Prefill a request's primer, and return the correction for its answer's counts."""
        return await priming.prime(self.driver(), fields, slot)

    async def prefill_tokens(self, slot: int, ids: Sequence[int]) -> Prefilled:
        """Leave exactly these tokens in a slot. Raises StepFailed."""
        return await self.driver().prefill(slot, ids)

    async def prefill_cuts(
        self,
        slot: int,
        ids: Sequence[int],
        lengths: Sequence[int],
    ) -> Callable[[bytes], bytes] | None:
        """Prefill these starts of a prompt, and return the correction for its answer's counts."""
        return await cuts.prefill_cuts(self.driver(), slot, ids, lengths)

    # Tenants

    async def may_isolate_slots(self) -> bool:
        """Tell whether the server can erase a slot, and is not known to have a prompt cache."""
        instance = self.info.instance
        has_prompt_cache = bool(self.options.cache_ram)
        if not has_prompt_cache and await self.driver().can_save():
            return True
        self._settle_isolation(instance, isolates=False)
        return False

    async def test_isolation(self, slot: int) -> None:
        """Settle `isolates_slots` by the test in `isolation`, which overwrites this slot."""
        instance = self.info.instance
        passed = await isolation.slots_stand_alone(self.driver(), slot)
        # A restart during the test would have looked like a lack of prompt cache.
        if await self.driver().instance() == instance:
            self._settle_isolation(instance, isolates=passed)

    def slot_fields(self, fields: Fields, slot: int, *, reuses: bool) -> Fields:
        """Return the fields that send a request to one slot, whatever its own say."""
        return request_fields.forcing_slot(fields, slot, reuses=reuses)

    def _settle_isolation(self, instance: str, *, isolates: bool) -> None:
        """Record what was found of a process, unless another has replaced it meanwhile."""
        if instance == self.info.instance:
            self.isolates_slots = isolates

    # Slot files

    def driver(self, fields: Fields | None = None, dialect: str = "") -> LlamaDriver:
        """Return a driver for the slots, with the LoRA adapters of a request if there is one."""
        native = request_fields.native_fields(fields or {}, dialect)
        return LlamaDriver(self.client, native.get("lora"))

    def slot_probe(self) -> LlamaProbe:
        """Return new trials of the server's slot files."""
        options = self.options
        tail = min(options.batch_size, options.ubatch_size + LAST_TOKENS)
        from_flags = Capabilities(max_checkpoints=options.ctx_checkpoints, tail=tail)
        separate_pools = self.info.n_slots != 1 and not options.kv_unified
        declared = WindowFlags(
            options.batch_size, options.ubatch_size, separate_pools, options.swa_full
        )
        return LlamaProbe(self.driver(), self.info, self._address, from_flags, declared)

    @classmethod
    def file_format(cls) -> "FileFormat":
        """Return the layout of llama.cpp's slot files."""
        from milepost.engines.llamacpp.files.slot_format import LlamaFormat  # it loads NumPy

        return LlamaFormat()

    def thin_file(self, path: Path, keep: Keep) -> Thinned | None:
        """Drop checkpoints from a slot file; see `slot_file.thin`. It blocks."""
        return slot_file.thin(path, keep)
