"""Group the backends into one pool for each model, and find the pool for a request."""

import asyncio
import math
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from cachetools import LRUCache, TTLCache

from milepost.core.errors import ProxyError, quoted, unavailable
from milepost.dialects import ROUTED
from milepost.dialects.folding import Fold
from milepost.engines.base import Card
from milepost.engines.routes import MODELS, models_in, public_card
from milepost.fleet.backend import OLLAMA_PREFIX, UNNAMED, Backend, Health
from milepost.fleet.crashes import Crashes
from milepost.fleet.failures import Failure
from milepost.fleet.pool_routes import PoolRoutes, preferred_props
from milepost.prompts import EngineRoutes, Identifier

__all__ = ["UNNAMED", "Backend", "Fleet", "Health", "Pool"]

MAX_NAME_LENGTH = 1024  # of a model's name in a request
MAX_NAMES_IN_ERROR = 50
MAX_KNOWN_NAMES = 4096  # for which the backends that listed them are remembered
MAX_UNLISTED_POOLS = 64
MAX_FAILED_REQUESTS = 4096
FAILURE_SECONDS = 600.0  # for which a failed request is remembered
MAX_FOLDS = 32  # in each pool
FOLD_SECONDS = 600.0  # for which a fold is remembered, where a change of template cannot be seen

Failures = dict[str, Failure]  # of one request, by the name of the backend


@dataclass(slots=True, eq=False)
class Pool:
    """The backends of one model, and what turns that model's requests into keys."""

    model: str
    identifier: Identifier
    routes: PoolRoutes | None  # None if no backend can tokenise
    folds: TTLCache[Fold, bool]  # of the system messages that its template refuses
    backends: list[Backend] = field(default_factory=list)
    listed: bool = True  # otherwise its backends are only being offered the name


class Fleet:
    """All the backends, and their pools. Call `regroup` after either may have changed."""

    def __init__(self, make_identifier: Callable[[str, EngineRoutes | None], Identifier]) -> None:
        self.backends: dict[str, Backend] = {}
        self.revision = 0  # rises when a name may lead to other backends than before
        self.crashes = Crashes()
        # The backends that failed each recent request. They are to blame if another serves it.
        self.failures: TTLCache[int, Failures] = TTLCache(MAX_FAILED_REQUESTS, FAILURE_SECONDS)
        self._make_identifier = make_identifier
        self._layout: object = None  # what `revision` stands for
        self._pools: dict[str, Pool] = {}  # by model
        self._aliases: dict[str, Pool] = {}  # by the other names that backends give their models
        self._unlisted = LRUCache[str, Pool](MAX_UNLISTED_POOLS)
        self._listers = LRUCache[str, set[str]](MAX_KNOWN_NAMES)  # who has listed each name
        self._tokenizer_loads: set[asyncio.Task[None]] = set()
        # What `stable` has chosen. There can be several, as engines differ in the reads they list.
        self._stable: list[Backend] = []

    @property
    def pools(self) -> list[Pool]:
        """List the pools of the models that some backend lists."""
        return list(self._pools.values())

    def regroup(self) -> None:
        """Sort the backends into pools again. A backend that is down keeps its models."""
        members: dict[str, list[Backend]] = {}
        aliases: dict[str, str] = {}
        for backend in self.backends.values():
            for model in backend.models:
                members.setdefault(model, []).append(backend)
            aliases |= _aliases_of(backend)

        self._pools = {model: self._update_pool(model, members[model]) for model in members}
        self._aliases = {}
        for alias, model in aliases.items():
            if model in self._pools:
                self._aliases[alias] = self._pools[model]

        for name, pool in (self._aliases | self._pools).items():
            earlier = self._listers.get(name, set()) & self.backends.keys()
            self._listers[name] = earlier | {backend.name for backend in pool.backends}

        engines = [(backend, backend.engine) for backend in self.backends.values()]
        layout = (members, aliases, engines)
        if layout != self._layout:
            self._layout = layout
            self.revision += 1

    async def tokenizers_loaded(self, timeout_seconds: float) -> None:
        """Wait until every pool has loaded its tokenizer, or the time is up."""
        if self._tokenizer_loads:
            await asyncio.wait(self._tokenizer_loads, timeout=timeout_seconds)

    def close(self) -> None:
        """Stop loading tokenizers."""
        for task in self._tokenizer_loads:
            task.cancel()

    # From a model's name to a pool

    def resolve(self, model: object, aliases: Sequence[tuple[str, str]]) -> str | None:
        """Return the model that a request's `model` field stands for, or None if it is not text.

        `aliases` are the operator's, as pairs of a pattern and a model. A name that a backend
        lists is never replaced.
        """
        if not isinstance(model, str):
            return None
        if self.lists(model) or len(model) > MAX_NAME_LENGTH:
            return model
        for pattern, real_model in aliases:
            if fnmatchcase(model, pattern.replace("[", "[[]")):  # a bracket stands for itself
                return real_model
        return model

    def lists(self, name: str) -> bool:
        """Tell whether some backend lists a name, as a model or as an alias of one."""
        return name in self._pools or name in self._aliases

    def former_listers(self, name: str) -> set[str] | None:
        """Name the backends that once listed a name, or return None if none ever has."""
        return self._listers.get(name)

    def catch_all(self) -> Pool | None:
        """Return the pool that takes every name: the `UNNAMED` one, or else the only one."""
        if UNNAMED in self._pools:
            return self._pools[UNNAMED]
        if len(self._pools) == 1 and self._default_pools():
            return self.pools[0]
        return None

    def unlisted(self, name: str, backends: list[Backend]) -> Pool:
        """Return a pool for a name that these backends do not list, but may accept.

        Its prompts are tokenised as those of the first backend's first model.
        """
        name = name[:MAX_NAME_LENGTH]
        if name not in self._unlisted:
            identifier = self._pools[backends[0].models[0]].identifier
            folds: TTLCache[Fold, bool] = TTLCache(MAX_FOLDS, FOLD_SECONDS)
            self._unlisted[name] = Pool(name, identifier, routes=None, folds=folds, listed=False)
        return replace(self._unlisted[name], backends=backends)

    def pool(self, model: object, path: str = "") -> Pool:
        """Return a model's pool, less the backends whose engine is known to lack the route.

        If all of them lack it, try the pool that has the name as an alias, and then leave it to
        the backends to refuse. Raises ProxyError if no pool takes the name.
        """
        named = self._pool_named(model)
        if not path.startswith(OLLAMA_PREFIX) and path not in ROUTED:
            return named
        aliased = self._aliases.get(str(model), named)
        for pool in (named, aliased):
            able = [backend for backend in pool.backends if backend.has_route(path)]
            if not able:
                continue
            if len(able) == len(pool.backends):
                return pool
            return replace(pool, backends=able)
        return named

    def unknown(self, model: str) -> ProxyError:
        """Return the error for a model that no backend serves."""
        names = sorted(self._pools.keys() - {UNNAMED})
        known = ", ".join(names[:MAX_NAMES_IN_ERROR])
        message = f"The model {quoted(model)} is not served here. Known models: {known}."
        return ProxyError(404, "model_not_found", message)

    # From a pool to backends. Where the pool is None, the whole fleet stands in for it.

    def members(
        self,
        pool: Pool | None,
        owner: Backend | None,
        tried: Container[str],
    ) -> list[Backend]:
        """List the backends that could take a request, whatever their health, less those `tried`.

        If the request follows a stored response, only that response's `owner` could. It serves
        the request even while draining.
        """
        if owner:
            return self._untried([owner], tried)
        undrained = [backend for backend in self._backends_of(pool) if not backend.draining]
        return self._untried(undrained, tried)

    def serving(
        self,
        pool: Pool | None,
        owner: Backend | None = None,
        tried: Container[str] = (),
    ) -> list[Backend]:
        """List the `members` that may take a request now."""
        return [backend for backend in self.members(pool, owner, tried) if backend.usable]

    def candidates(
        self,
        pool: Pool | None,
        owner: Backend | None = None,
        tried: Container[str] = (),
    ) -> list[Backend]:
        """List the `members` that may take a request now or, if there are none, any that run.

        Health is only a guess, and a guess may not refuse a request.
        """
        members = self.members(pool, owner, tried)
        if usable := [backend for backend in members if backend.usable]:
            return usable
        running = [backend for backend in members if backend.running]
        return [backend for backend in running if backend.health is not Health.UNLOADED]

    def has_stand_in(self, backend: Backend) -> bool:
        """Tell whether each of a backend's models has another backend that is usable."""
        pools = [self._pools[model] for model in backend.models if model in self._pools]
        if not pools:
            return False
        return all(self.serving(pool, tried=[backend.name]) for pool in pools)

    def is_drained(self, pool: Pool | None) -> bool:
        """Tell whether a pool has backends, and all of them are drained."""
        backends = self._backends_of(pool)
        return bool(backends) and all(backend.draining for backend in backends)

    def stable(self, among: Sequence[Backend]) -> list[Backend]:
        """Pick one of these backends, the same for as long as it stays healthy.

        Return it as a list, which is empty if `among` is.
        """
        serving = self.serving(None)
        self._stable = [backend for backend in self._stable if backend in serving]
        for backend in self._stable:
            if backend in among:
                return [backend]
        chosen = list(among[:1])
        self._stable += chosen
        return chosen

    def with_model(self, model: str | None, among: list[Backend]) -> list[Backend]:
        """Return those of these servers that have the model, or all if none is known to."""
        pool = self._listed_pool(model)
        if pool is None:
            return among
        servers = [backend.server or backend for backend in pool.backends]
        having_model = [backend for backend in among if backend in servers]
        return having_model or among

    # What clients are told of the whole fleet

    def cards(self) -> list[Card]:
        """List a card for each model, as `/v1/models` shows them. The first backend's wins."""
        cards: dict[str, Card] = {}
        for backend in self.backends.values():
            server = backend.server or backend
            reported = {card["id"]: card for card in server.engine.info.cards}
            for model in backend.models:
                plain = {"id": model, "object": "model", "created": 0, "owned_by": "milepost"}
                cards.setdefault(model, reported.get(model, plain))
        return [public_card(card) for model, card in cards.items() if model != UNNAMED]

    def listing(self, path: str) -> Mapping[str, Any]:
        """Return the answer on one of `Routes.listings`, merged over the backends that have it."""
        answers = self._listings(path)
        if not answers:  # clients take even an empty list for an Ollama
            raise ProxyError(404, "not_ollama", "No Ollama backend is available.")
        if path.endswith("/version"):
            return answers[0]
        merged = {model["name"]: model for answer in answers for model in models_in(answer)}
        return {"models": list(merged.values())}

    def beside_cards(self) -> Mapping[str, Any]:
        """Return the second list in llama.cpp's `/v1/models`, which says what takes images."""
        if not self._listings(MODELS):
            return {}
        return self.listing(MODELS)

    def _listings(self, path: str) -> list[Mapping[str, Any]]:
        """List the usable backends' answers on a path."""
        infos = [backend.engine.info for backend in self.backends.values() if backend.usable]
        return [info.listings[path] for info in infos if path in info.listings]

    def _untried(self, backends: list[Backend], tried: Container[str]) -> list[Backend]:
        """Leave out the backends that were tried, or removed since the request found its pool."""
        untried = [backend for backend in backends if backend.name not in tried]
        return [backend for backend in untried if self.backends.get(backend.name) is backend]

    def _backends_of(self, pool: Pool | None) -> Collection[Backend]:
        if pool:
            return pool.backends
        return self.backends.values()

    def _listed_pool(self, name: str | None) -> Pool | None:
        """Return the pool whose backends list a name, as a model or else as an alias."""
        if not name:
            return None
        return self._pools.get(name) or self._aliases.get(name)

    def _pool_named(self, model: object) -> Pool:
        """Return the pool for a request's `model` field, which may be missing or unknown."""
        if not self._pools:
            raise unavailable("no_backend", "No backend has answered yet.")
        name = ""
        if isinstance(model, str):
            name = model
        if listed := self._listed_pool(name):
            return listed

        any_pool_will_do = not name or len(self._pools) == 1
        defaults = self._default_pools()
        if any_pool_will_do and defaults:
            for pool in defaults:
                if any(backend.usable for backend in pool.backends):
                    return pool
            return defaults[0]
        if UNNAMED in self._pools:
            return self._pools[UNNAMED]
        raise self.unknown(name)

    def _default_pools(self) -> list[Pool]:
        """List the pools that may take a missing or unknown name. A router would refuse it."""
        return [pool for pool in self._pools.values() if not pool.backends[0].swappable]

    def _update_pool(self, model: str, backends: list[Backend]) -> Pool:
        """Return a model's pool, with these backends.

        The pool keeps its identifier, and so its keys, for as long as the template stays the same.
        """
        tokenisers = [backend for backend in backends if backend.engine.info.props]
        pool = self._pools.get(model)
        if pool is None or _template_changed(pool, tokenisers):
            pool = self._new_pool(model, tokenisers)
        pool.backends = backends
        if pool.routes:
            kind = pool.routes.props.get("tokenize")
            pool.routes.backends = _of_kind(tokenisers, kind)
        return pool

    def _new_pool(self, model: str, tokenisers: list[Backend]) -> Pool:
        """Return an empty pool, and start loading its tokenizer."""
        routes = None
        fold_seconds = FOLD_SECONDS
        if tokenisers:
            routes = PoolRoutes(preferred_props(tokenisers)[0], tokenisers)
            if "chat_template" in routes.props:  # a new template will make a new pool
                fold_seconds = math.inf
        folds: TTLCache[Fold, bool] = TTLCache(MAX_FOLDS, fold_seconds)
        pool = Pool(model, self._make_identifier(model, routes), routes, folds)

        task = asyncio.create_task(pool.identifier.load())
        self._tokenizer_loads.add(task)
        task.add_done_callback(self._tokenizer_loads.discard)
        return pool


def _template_changed(pool: Pool, tokenisers: list[Backend]) -> bool:
    """Tell whether backends can tokenise for a pool, and none does it as the pool has so far."""
    if not tokenisers:
        return False
    if pool.routes is None:
        return True
    return not any(pool.routes.tokenises_like(props) for props in preferred_props(tokenisers))


def _of_kind(backends: list[Backend], kind: object) -> list[Backend]:
    """List the backends whose tokenize route is of this kind."""
    return [backend for backend in backends if backend.engine.info.props.get("tokenize") == kind]


def _aliases_of(backend: Backend) -> dict[str, str]:
    """Return the model for each other name that a backend gives one."""
    info = backend.engine.info
    aliases = dict(info.aliases)
    for card in info.cards:
        names = card.get("aliases")
        if isinstance(names, list):
            aliases |= {name: card["id"] for name in names if isinstance(name, str)}
    return aliases
