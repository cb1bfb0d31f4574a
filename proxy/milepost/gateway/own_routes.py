"""The routes that Milepost answers from what it already knows."""

import asyncio
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from milepost.config import Settings
from milepost.gateway.access import has_any_key
from milepost.gateway.fleet import Fleet
from milepost.gateway.origins import check_host, check_origin, is_own_host
from milepost.gateway.refusal import Refusal
from milepost.gateway.traffic import Traffic
from milepost.metrics import CONTENT_TYPE, Metrics
from milepost.state.interface import State

ANY_ORIGIN = {"Access-Control-Allow-Origin": "*"}


@dataclass(frozen=True, slots=True)
class OwnRoutes:
    settings: Settings
    fleet: Fleet
    state: State
    waiting: Sized
    traffic: Traffic
    metrics: Metrics
    warm: asyncio.Event

    def answer(self, request: web.BaseRequest) -> web.Response | None:
        """Health and metrics need no key and are not logged."""
        if request.method not in ("GET", "HEAD"):
            return None
        match request.path:
            case "/healthz":
                return _json({"status": "ok"}, headers=ANY_ORIGIN)
            case "/readyz" | "/health" | "/v1/health":
                return self._readiness(request.headers)
            case "/metrics":
                return self._metrics(request)
        return None

    def models(self, path: str) -> web.Response:
        if path.startswith("/api/"):
            return _json(self.fleet.listing(path))
        cards = self.fleet.cards()
        wanted = path.partition("/models/")[2].rstrip("/")
        if not wanted:
            return _json({"object": "list", "data": cards})
        for card in cards:
            if card["id"] == wanted:
                return _json(card)
        raise self.fleet.unknown(wanted)

    def _readiness(self, headers: Mapping[str, str]) -> web.Response:
        ready = self.warm.is_set() and self.fleet.ready
        status = "draining" if self.traffic.draining else "ok" if ready else "unavailable"
        code = 200 if status == "ok" else 503
        # Backends are named after their addresses, which a web page must not learn. A balancer needs only the status.
        if "Origin" in headers or not (is_own_host(headers, self.settings) or has_any_key(headers, self.settings)):
            return _json({"status": status}, code, ANY_ORIGIN)
        health = {name: str(backend.health) for name, backend in self.fleet.backends.items()}
        return _json({"status": status, "state": self.state.status, "backends": health}, code)

    def _metrics(self, request: web.BaseRequest) -> web.Response:
        if not has_any_key(request.headers, self.settings):  # the labels name the backends
            try:
                check_host(request.headers, self.settings)
                check_origin(request.headers, self.settings)
            except Refusal as refusal:
                return refusal.response(request)
        self.metrics.up.clear()
        self.metrics.in_flight.clear()
        for name, backend in self.fleet.backends.items():
            standing = self.state.ledger.standings.get(name)
            self.metrics.up.labels(name).set(backend.usable)
            self.metrics.in_flight.labels(name).set(len(standing.running) if standing else 0)
        self.metrics.waiting.set(len(self.waiting))
        self.metrics.shared.set(self.state.status == "shared")
        self.metrics.store_bytes.set(store.catalogue.size if (store := self.state.ledger.store) else 0)
        return web.Response(body=self.metrics.render(), headers={"Content-Type": CONTENT_TYPE})


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(value), content_type="application/json", headers=headers)
