"""The backends, grouped into one pool for each model."""

import asyncio
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote

from cachetools import LRUCache, TTLCache

from milepost.config import BackendSettings
from milepost.core.errors import ProxyError, quoted, unavailable
from milepost.dialects import ROUTED
from milepost.dialects.folding import Fold
from milepost.engines import ENGINES
from milepost.engines.base import Card
from milepost.engines.client import NETWORK_ERRORS, NEVER_CONNECTED, BackendClient, ClientSessions
from milepost.engines.routes import models_in, public_card
from milepost.fleet.crashes import Crashes, Process
from milepost.fleet.failures import Failure, Standing
from milepost.fleet.stalls import Evidence
from milepost.prompts import EngineRefused, EngineRoutes, EngineUnavailable, Identifier

UNNAMED = ""  # the pool of backends that list no model; it takes every name that no other pool does
LISTED_NAMES = 50
MOST_UNLISTED = 64  # names whose pools are kept
LONGEST_NAME = 1024
MAX_KNOWN_NAMES = 4096
MAX_FAILED_REQUESTS = 4096
FAILURE_MEMORY_SECONDS = 600.0
MOST_FOLDS = 32
FOLD_SECONDS = 600.0  # for which a fold is remembered, where a change of template cannot be seen


class Health(StrEnum):
    UNKNOWN = "unknown"  # not probed yet
    UP = "up"
    BUSY = "busy"  # it has our work and is slow to answer probes
    LOADING = "loading"
    UNLOADED = "unloaded"  # a model that its server will load for the next request
    DOWN = "down"


class Backend:
    """One inference server, or one of the parts of a `server`."""

    def __init__(self, settings: BackendSettings, sessions: ClientSessions, server: "Backend | None" = None) -> None:
        self.server = server
        self.settings = settings
        self.name = settings.name
        self.client = BackendClient(settings, sessions)
        self.engine = ENGINES[-1](settings, self.client)  # until it has answered; its `info` outlives its health
        self.answered = False
        self.health = Health.UNKNOWN
        self.draining = False  # it takes no new sessions or turns
        self.reason: str | None = None  # for its health, when that is not good
        self.evidence = Evidence()
        self.standing = Standing()
        self.process = Process(ended_at=-math.inf)  # the latest that has answered
        self.wanted = asyncio.Event()  # set to have it probed now
        self.frozen = asyncio.Event()  # set while the engine is so surely frozen that whoever started it may kill it
        self.checked = asyncio.Event()  # set for a moment after each probe
        self.probing = asyncio.Lock()  # so that an older answer never overwrites a newer one
        self.swapping = asyncio.Lock()  # a server loads one model at a time
        self.last_wanted = 0.0  # when a request last came for a model that can be swapped out
        self.can_save = False  # without the store: it was seen to have a folder for slot files

    @property
    def usable(self) -> bool:
        return self.health in (Health.UP, Health.BUSY)

    @property
    def running(self) -> bool:
        """Tell whether the process that last answered a probe is still there, for all that is known."""
        return self.process.ended_at is None

    @property
    def in_doubt(self) -> bool:
        return self.evidence.unanswered > 0

    @property
    def is_due_for_trial(self) -> bool:
        """Tell whether it is left out only for what its requests got, and has rested."""
        if not self.standing.is_due(self.client.clock.now):
            return False
        is_idle = not self.evidence.requests and not self.evidence.failures
        return self.health is Health.DOWN and self.running and is_idle and not self.draining

    @property
    def swappable(self) -> bool:
        return self.server is not None and self.server.engine.swaps_models

    @property
    def unloaded(self) -> bool:
        return self.settings.part in self.engine.info.unloaded

    @property
    def parts(self) -> list[BackendSettings]:
        return [
            replace(self.settings, name=f"{self.name}/{quote(part, safe='')}", engine=self.engine.name, part=part)
            for part in self.engine.info.parts
        ]

    @property
    def models(self) -> list[str]:
        if self.engine.info.parts or (self.engine.swaps_models and not self.server):
            return []  # its parts serve in its place
        if self.swappable:
            return [self.settings.part]
        listed = list(dict.fromkeys([*self.settings.models, *(card["id"] for card in self.engine.info.cards)]))
        return listed or ([UNNAMED] if self.answered else [])

    def has_route(self, path: str) -> bool:
        """Tell whether it may have a route. Only an engine that says so has Ollama's."""
        paths = self.engine.info.paths
        return not path.startswith("/api/") if paths is None else path in paths


class PoolRoutes:
    """The template and tokenize routes of whichever of a pool's backends answers."""

    def __init__(self, props: Mapping[str, Any], backends: Sequence[Backend]) -> None:
        self.props = props
        self.backends = backends

    async def post(self, path: str, body: bytes) -> Any:
        for backend in sorted(self.backends, key=lambda backend: (backend.health != Health.UP, backend.in_doubt)):
            if not backend.usable:
                continue
            process = backend.process
            try:
                answer = await backend.client.call(path, body)
            except NEVER_CONNECTED:
                continue
            except NETWORK_ERRORS:
                process.dropped_calls += 1
                continue
            if answer.status == 200:
                return answer.body
            if answer.status not in (429, 502, 503, 504):
                raise EngineRefused(f"{path} gave {answer.status}")
        raise EngineUnavailable(path)


@dataclass(slots=True, eq=False)
class Pool:
    """The backends of one model, and what turns that model's requests into keys."""

    model: str
    identifier: Identifier
    routes: PoolRoutes | None
    folds: TTLCache[Fold, bool]  # of the system messages that its template refuses
    backends: list[Backend] = field(default_factory=list)
    listed: bool = True  # otherwise its backends are only being offered the name


class Fleet:
    def __init__(self, make_identifier: Callable[[str, EngineRoutes | None], Identifier]) -> None:
        self.backends: dict[str, Backend] = {}
        self.revision = 0  # rises when a name may lead to other backends than before
        self.crashes = Crashes()
        # For each recent request, the backends that failed it. They are to blame if another serves it.
        self.failures: TTLCache[int, dict[str, Failure]] = TTLCache(MAX_FAILED_REQUESTS, FAILURE_MEMORY_SECONDS)
        self._make_identifier = make_identifier
        self._layout: object = None
        self._listers: LRUCache[str, set[str]] = LRUCache(MAX_KNOWN_NAMES)  # the backends that have listed each name
        self._pools: dict[str, Pool] = {}
        self._aliases: dict[str, Pool] = {}
        self._unlisted: LRUCache[str, Pool] = LRUCache(MOST_UNLISTED)
        self._loading: set[asyncio.Task[None]] = set()
        self._stable: list[Backend] = []  # those chosen so far; engines differ in the reads that they list

    @property
    def pools(self) -> list[Pool]:
        return list(self._pools.values())

    def regroup(self) -> None:
        """Sort the backends into pools again, after a change in what one says. One that is down keeps its models."""
        members: dict[str, list[Backend]] = {}
        aliases: dict[str, str] = {}
        for backend in self.backends.values():
            for model in backend.models:
                members.setdefault(model, []).append(backend)
            aliases |= backend.engine.info.aliases
            aliases |= {alias: card["id"] for card in backend.engine.info.cards for alias in _aliases(card)}
        self._pools = {model: self._pool(model, backends) for model, backends in members.items()}
        self._aliases = {alias: self._pools[model] for alias, model in aliases.items() if model in self._pools}
        for name, pool in (self._aliases | self._pools).items():
            earlier = self._listers.get(name, set()) & self.backends.keys()
            self._listers[name] = earlier | {backend.name for backend in pool.backends}
        layout = members, aliases, [(backend, backend.engine) for backend in self.backends.values()]
        if layout != self._layout:
            self._layout = layout
            self.revision += 1

    def resolve(self, model: object, aliases: Sequence[tuple[str, str]]) -> str | None:
        """Give the model that a request's field stands for. A name that a backend lists is never an alias."""
        if not isinstance(model, str):
            return None
        if model in self._pools or model in self._aliases or len(model) > LONGEST_NAME:
            return model
        return next((real for alias, real in aliases if fnmatchcase(model, alias.replace("[", "[[]"))), model)

    def lists(self, name: str) -> bool:
        """Tell whether a name is that of a model here, or one of the aliases that its backends give."""
        return name in self._pools or name in self._aliases

    def former_listers(self, name: str) -> set[str] | None:
        """Name the backends that once listed a name, or return None if none ever has."""
        return self._listers.get(name)

    def catch_all(self) -> Pool | None:
        """Return the pool that takes every name: that of the backends which list no model, or the only one."""
        if UNNAMED in self._pools:
            return self._pools[UNNAMED]
        if len(self._pools) == 1 and self._defaults():
            return self.pools[0]
        return None

    def unlisted(self, name: str, backends: list[Backend]) -> Pool:
        """Give the pool for a name that these backends may take. Its prompts are counted as their first model's."""
        name = name[:LONGEST_NAME]
        if name not in self._unlisted:
            identifier = self._pools[backends[0].models[0]].identifier
            self._unlisted[name] = Pool(name, identifier, None, TTLCache(MOST_FOLDS, FOLD_SECONDS), listed=False)
        return replace(self._unlisted[name], backends=backends)

    def pool(self, model: object, path: str = "") -> Pool:
        """Give the backends of a model, less those whose engine is known to lack the route."""
        pool = self._named(model)
        if not path.startswith("/api/") and path not in ROUTED:
            return pool
        for each in (pool, self._aliases.get(str(model), pool)):
            if able := [backend for backend in each.backends if backend.has_route(path)]:
                return each if len(able) == len(each.backends) else replace(each, backends=able)
        return pool

    def listing(self, path: str) -> Mapping[str, Any]:
        """Give the answer on one of `Routes.listings`, for all the backends that have it together."""
        listings = [each.engine.info.listings for each in self.backends.values() if each.usable]
        answers = [each[path] for each in listings if path in each]
        if not path.endswith("/version"):
            merged = {model["name"]: model for answer in answers for model in models_in(answer)}
            return {"models": list(merged.values())}
        if not answers:
            raise ProxyError(404, "not_ollama", "No Ollama backend is available.")
        return answers[0]

    def unknown(self, model: str) -> ProxyError:
        known = ", ".join(sorted(self._pools.keys() - {UNNAMED})[:LISTED_NAMES])
        return ProxyError(
            404, "model_not_found", f"The model {quoted(model)} is not served here. Known models: {known}."
        )

    def serving(self, pool: Pool | None, owner: Backend | None = None, tried: Container[str] = ()) -> list[Backend]:
        """List those that may take a request now."""
        return [each for each in self.members(pool, owner, tried) if each.usable]

    def candidates(self, pool: Pool | None, owner: Backend | None = None, tried: Container[str] = ()) -> list[Backend]:
        """List those that may take a request now or, with none, any that runs, since its health is only a guess."""
        members = self.members(pool, owner, tried)
        if usable := [backend for backend in members if backend.usable]:
            return usable
        return [backend for backend in members if backend.running and backend.health is not Health.UNLOADED]

    def has_stand_in(self, backend: Backend) -> bool:
        """Tell whether each of a backend's models has another backend that is usable."""
        pools = [self._pools[model] for model in backend.models if model in self._pools]
        return bool(pools) and all(self.serving(pool, tried=[backend.name]) for pool in pools)

    def is_drained(self, pool: Pool | None) -> bool:
        """Tell whether a pool, or else the fleet, has backends and all of them are drained."""
        backends = pool.backends if pool else self.backends.values()
        return bool(backends) and all(backend.draining for backend in backends)

    def members(self, pool: Pool | None, owner: Backend | None, tried: Container[str]) -> list[Backend]:
        """List those that could, whatever their health. The `owner` of a stored response serves it even if draining."""
        members = pool.backends if pool else list(self.backends.values())
        members = [owner] if owner else [each for each in members if not each.draining]
        return [each for each in members if each.name not in tried and self.backends.get(each.name) is each]

    def stable(self, among: Sequence[Backend]) -> list[Backend]:
        """Pick one backend, the same for as long as it stays healthy."""
        serving = self.serving(None)
        self._stable = [backend for backend in self._stable if backend in serving]
        if not any(backend in among for backend in self._stable):
            self._stable += among[:1]
        return [backend for backend in self._stable if backend in among][:1]

    def with_model(self, model: str | None, among: list[Backend]) -> list[Backend]:
        """Return those of them that serve the model, or all of them if none is known to."""
        pool = self._pools.get(model) or self._aliases.get(model) if model else None
        servers = [backend.server or backend for backend in pool.backends] if pool else []
        return [backend for backend in among if backend in servers] or among

    def cards(self) -> list[Card]:
        cards: dict[str, Card] = {}
        for backend in self.backends.values():
            own = {card["id"]: card for card in (backend.server or backend).engine.info.cards}
            for model in backend.models:
                plain = {"id": model, "object": "model", "created": 0, "owned_by": "milepost"}
                cards.setdefault(model, own.get(model, plain))
        return [public_card(card) for model, card in cards.items() if model != UNNAMED]

    async def tokenizers_loaded(self, patience: float) -> None:
        if self._loading:
            await asyncio.wait(self._loading, timeout=patience)

    def close(self) -> None:
        for task in self._loading:
            task.cancel()

    def _named(self, model: object) -> Pool:
        if not self._pools:
            raise unavailable("no_backend", "No backend has answered yet.")
        name = model if isinstance(model, str) else ""
        if name and (pool := self._pools.get(name) or self._aliases.get(name)):
            return pool
        if (len(self._pools) == 1 or not name) and (pools := self._defaults()):
            return next((pool for pool in pools if any(backend.usable for backend in pool.backends)), pools[0])
        if UNNAMED in self._pools:
            return self._pools[UNNAMED]
        raise self.unknown(name)

    def _defaults(self) -> list[Pool]:
        """List the pools that may stand in for a missing or unknown name. A router would refuse it, so none of its."""
        return [pool for pool in self._pools.values() if not pool.backends[0].swappable]

    def _pool(self, model: str, backends: list[Backend]) -> Pool:
        """Give a model's pool. It keeps its identifier, and so its keys, for as long as the template stays the same."""
        props = {backend: backend.engine.info.props for backend in backends if backend.engine.info.props}
        # Among engines of two kinds, replicas must make keys in the same way, whichever answered them first.
        preferred = [each for each in props.values() if "tokenize" not in each] or list(props.values())
        pool = self._pools.get(model)
        if pool is None or (props and not any(pool.routes and _alike(pool.routes.props, each) for each in preferred)):
            routes = PoolRoutes(preferred[0], list(props)) if props else None
            shows_template = routes is not None and "chat_template" in routes.props
            folds: TTLCache[Fold, bool] = TTLCache(MOST_FOLDS, math.inf if shows_template else FOLD_SECONDS)
            pool = Pool(model, self._make_identifier(model, routes), routes, folds)
            task = asyncio.create_task(pool.identifier.load())
            self._loading.add(task)
            task.add_done_callback(self._loading.discard)
        pool.backends = backends
        if pool.routes:
            kind = pool.routes.props.get("tokenize")
            pool.routes.backends = [backend for backend in props if props[backend].get("tokenize") == kind]
        return pool


def _alike(left: Mapping[str, Any], right: Mapping[str, Any]) -> bool:
    return all(
        left.get(key) == right.get(key)
        for key in ("chat_template", "chat_template_caps", "model_path", "tokenize", "model")
    )


def _aliases(card: Card) -> list[str]:
    aliases = card.get("aliases")
    return [alias for alias in aliases if isinstance(alias, str)] if isinstance(aliases, list) else []
