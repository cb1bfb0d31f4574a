"""The backends, grouped into one pool for each model."""

import asyncio
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from milepost.dialects import ROUTED
from milepost.engines import ENGINES
from milepost.engines.backend import Backend, Health
from milepost.engines.engine import Card
from milepost.engines.link import NETWORK_ERRORS
from milepost.engines.ollama import models_in
from milepost.engines.routes import Routes, public_card
from milepost.gateway.refusal import Refusal, quoted, unavailable
from milepost.prompts import EngineRefused, EngineRoutes, EngineUnavailable, Identifier

UNNAMED = ""  # the pool of backends that list no model; it takes every name that no other pool does
LISTED_NAMES = 50
DEFAULT_TAG = ":latest"  # Ollama lists it, and its clients leave it out

IdentifierFactory = Callable[[str, EngineRoutes | None], Identifier]


class PoolRoutes:
    """The template and tokenize routes of whichever of a pool's backends answers."""

    def __init__(self, props: Mapping[str, Any], backends: Sequence[Backend]) -> None:
        self.props = props
        self.backends = backends

    async def post(self, path: str, body: bytes) -> Any:
        for backend in sorted(self.backends, key=lambda backend: backend.health != Health.UP):
            if not backend.usable:
                continue
            try:
                answer = await backend.link.call(path, body)
            except NETWORK_ERRORS:
                continue
            if answer.status == 200:
                return answer.body
            if answer.status not in (429, 502, 503, 504):
                raise EngineRefused(f"{path} gave {answer.status}")
        raise EngineUnavailable(path)


@dataclass(slots=True, eq=False)
class Pool:
    model: str
    identifier: Identifier
    routes: PoolRoutes | None
    backends: list[Backend] = field(default_factory=list)


class Fleet:
    def __init__(self, make_identifier: IdentifierFactory) -> None:
        self.backends: dict[str, Backend] = {}
        self._make_identifier = make_identifier
        self._pools: dict[str, Pool] = {}
        self._names: dict[str, Pool] = {}
        self._loading: set[asyncio.Task[None]] = set()
        self._stable: list[Backend] = []  # those chosen so far; engines differ in the reads that they list

    @property
    def probed(self) -> bool:
        return all(backend.health != Health.UNKNOWN for backend in self.backends.values())

    @property
    def ready(self) -> bool:
        return any(backend.usable and not backend.draining for backend in self.backends.values())

    @property
    def pools(self) -> list[Pool]:
        return list(self._pools.values())

    def regroup(self) -> None:
        """Call when a backend's description changes. A backend that is down keeps its models."""
        members: dict[str, list[Backend]] = {}
        for backend in self.backends.values():
            for model in _models(backend):
                members.setdefault(model, []).append(backend)
        self._pools = {model: self._pool(model, backends) for model, backends in members.items()}
        self._names = {
            alias: self._pools[card["id"]]
            for backend in self.backends.values()
            for card in _cards(backend)
            for alias in _aliases(card)
            if card["id"] in self._pools
        } | self._pools

    def pool(self, model: object, path: str = "") -> Pool:
        """The backends of that model, less those whose engine is known to lack the route."""
        native = path.startswith("/api/")
        pool = (self._pools.get(f"{model}{DEFAULT_TAG}") if native else None) or self._named(model)
        if not native and path not in ROUTED:
            return pool
        able = [backend for backend in pool.backends if _has_route(backend, path)]
        return replace(pool, backends=able) if 0 < len(able) < len(pool.backends) else pool

    def listing(self, path: str) -> Mapping[str, Any]:
        """Ollama's answer on that path, for all the Ollama backends together."""
        path = path.rstrip("/")
        described = (each.description for each in self.backends.values() if each.description and each.usable)
        answers = [description.listings[path] for description in described if path in description.listings]
        if path != "/api/version":
            merged = {model["name"]: model for answer in answers for model in models_in(answer)}
            return {"models": list(merged.values())}
        if not answers:
            raise Refusal(404, "not_ollama", "No Ollama backend is available.")
        return answers[0]

    def _named(self, model: object) -> Pool:
        if not self._pools:
            raise unavailable("no_backend", "No backend has answered yet.")
        if isinstance(model, str) and model and (pool := self._names.get(model)):
            return pool
        if len(self._pools) == 1 or not isinstance(model, str) or not model:
            pools = list(self._pools.values())
            return next((pool for pool in pools if any(backend.usable for backend in pool.backends)), pools[0])
        if UNNAMED in self._pools:
            return self._pools[UNNAMED]
        raise self.unknown(model)

    def unknown(self, model: str) -> Refusal:
        known = ", ".join(sorted(self._pools.keys() - {UNNAMED})[:LISTED_NAMES])
        return Refusal(404, "model_not_found", f"The model {quoted(model)} is not served here. Known models: {known}.")

    def serving(self, pool: Pool | None, home: Backend | None = None, tried: Container[str] = ()) -> list[Backend]:
        """Those that may take a request now."""
        return [each for each in self.candidates(pool, home, tried) if each.usable]

    def candidates(self, pool: Pool | None, home: Backend | None, tried: Container[str]) -> list[Backend]:
        """Those that could, whatever their health. A draining backend still serves the responses that it stores."""
        members = [home] if home else pool.backends if pool else self.backends.values()
        return [
            each
            for each in members
            if (home or not each.draining) and each.name not in tried and self.backends.get(each.name) is each
        ]

    def stable(self, among: Iterable[Backend]) -> list[Backend]:
        """One backend, the same for as long as it stays healthy."""
        usable, serving = list(among), self.serving(None)
        self._stable = [backend for backend in self._stable if backend in serving]
        if chosen := [backend for backend in self._stable if backend in usable]:
            return chosen[:1]
        self._stable += usable[:1]
        return usable[:1]

    def with_model(self, model: str | None, among: list[Backend]) -> list[Backend]:
        """Return those of them that serve the model, or all of them if none is known to."""
        pool = self._names.get(model) if model else None
        return [backend for backend in among if pool and backend in pool.backends] or among

    def cards(self) -> list[Card]:
        cards: dict[str, Card] = {}
        for backend in self.backends.values():
            own = {card["id"]: card for card in _cards(backend)}
            for model in _models(backend):
                plain = {"id": model, "object": "model", "created": 0, "owned_by": "milepost"}
                cards.setdefault(model, own.get(model, plain))
        return [public_card(card) for model, card in cards.items() if model != UNNAMED]

    def close(self) -> None:
        for task in self._loading:
            task.cancel()

    def _pool(self, model: str, backends: list[Backend]) -> Pool:
        """A pool keeps its identifier, and so its keys, for as long as the template stays the same."""
        tokenising = [backend for backend in backends if backend.description and backend.description.props]
        found = [backend.description.props for backend in tokenising if backend.description]
        pool = self._pools.get(model)
        if pool is None or (found and not (pool.routes and any(_alike(pool.routes.props, props) for props in found))):
            routes = PoolRoutes(found[0], tokenising) if found else None
            pool = Pool(model, self._make_identifier(model, routes), routes)
            task = asyncio.create_task(pool.identifier.load())
            self._loading.add(task)
            task.add_done_callback(self._loading.discard)
        pool.backends = backends
        if pool.routes:
            kind = pool.routes.props.get("tokenize")
            pool.routes.backends = [
                each for each in tokenising if each.description and each.description.props.get("tokenize") == kind
            ]
        return pool


def routes_of(backend: Backend) -> Routes:
    """Return a backend's allow list. One that has never answered has that of a server of unknown kind."""
    if backend.description and backend.description.routes:
        return backend.description.routes
    return (backend.engine or ENGINES[-1]).routes


def taking(pool: Pool, path: str) -> Pool | None:
    """Return the part of a pool whose engines list a POST to this path, or None if none does."""
    listing = [backend for backend in pool.backends if path in routes_of(backend).posts]
    if len(listing) == len(pool.backends):
        return pool
    return replace(pool, backends=listing) if listing else None


def _alike(left: Mapping[str, Any], right: Mapping[str, Any]) -> bool:
    return all(
        left.get(key) == right.get(key)
        for key in ("chat_template", "chat_template_caps", "model_path", "tokenize", "model")
    )


def _cards(backend: Backend) -> Sequence[Card]:
    return backend.description.cards if backend.description else ()


def _models(backend: Backend) -> list[str]:
    listed = list(dict.fromkeys([*backend.settings.models, *(card["id"] for card in _cards(backend))]))
    return listed or ([UNNAMED] if backend.description else [])


def _aliases(card: Card) -> list[str]:
    aliases = card.get("aliases")
    listed = [alias for alias in aliases if isinstance(alias, str)] if isinstance(aliases, list) else []
    return [*listed, card["id"].removesuffix(DEFAULT_TAG)]


def _has_route(backend: Backend, path: str) -> bool:
    paths = backend.description.paths if backend.description else None
    return not path.startswith("/api/") if paths is None else path in paths
