"""The routes that Milepost answers from what it already knows."""

import asyncio
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from milepost.gateway.fleet import Fleet
from milepost.gateway.traffic import Traffic
from milepost.metrics import CONTENT_TYPE, Metrics
from milepost.state.interface import State


@dataclass(frozen=True, slots=True)
class OwnRoutes:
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
                return _json({"status": "ok"})
            case "/readyz" | "/health" | "/v1/health":
                return self._readiness()
            case "/metrics":
                return self._metrics()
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

    def _readiness(self) -> web.Response:
        ready = self.warm.is_set() and self.fleet.ready
        status = "draining" if self.traffic.draining else "ok" if ready else "unavailable"
        health = {name: str(backend.health) for name, backend in self.fleet.backends.items()}
        return _json({"status": status, "state": self.state.status, "backends": health}, 200 if status == "ok" else 503)

    def _metrics(self) -> web.Response:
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


def _json(value: Any, status: int = 200) -> web.Response:
    # Pages on other origins read the model list and health straight from engines, so they may here too.
    headers = {"Access-Control-Allow-Origin": "*"}
    return web.Response(status=status, body=orjson.dumps(value), content_type="application/json", headers=headers)
