"""What `milepost doctor` checks. Nothing here reads a prompt or touches a slot unless a trial is asked for."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from milepost.admin.access import is_loopback
from milepost.admin.advice import advice
from milepost.config import Settings
from milepost.engines.backend import Backend, Health
from milepost.engines.link import NETWORK_ERRORS, Link, open_sessions
from milepost.engines.probe import NotReady, probe
from milepost.engines.slot_files import Saving, StepRefused, can_save
from milepost.gateway.fleet import Fleet
from milepost.identify import Identifier
from milepost.state.connection import REDIS_ERRORS, connected
from milepost.state.wire import VERSION
from milepost.steering.vault import Vault

PATIENCE = 60.0  # for a tokenizer to load, or a trial to end


@dataclass(frozen=True, slots=True)
class Check:
    level: Literal["ok", "advice", "problem"]
    subject: str
    message: str
    fix: str | None = None


async def checkup(settings: Settings, trial: bool) -> AsyncIterator[Check]:
    for check in await asyncio.to_thread(_settings, settings):
        yield check
    if settings.redis:
        yield await _redis(settings)
    with ThreadPoolExecutor(2) as executor:
        fleet = Fleet(lambda model, routes: Identifier(settings.tokenizer, model, routes, executor))
        async with open_sessions(settings.connect_timeout, settings.idle_timeout) as sessions:
            fleet.backends = {each.name: Backend(each, Link(each, sessions)) for each in settings.backends}
            vaults: list[Vault] = []
            probes = await asyncio.gather(*(_probe(backend, settings) for backend in fleet.backends.values()))
            for backend, probed in zip(fleet.backends.values(), probes, strict=True):
                yield probed
                for check in await _abilities(backend, settings, vaults if trial else None):
                    yield check
            fleet.regroup()
            for pool in fleet.pools:
                yield await _tokenizer(pool.model, pool.identifier, settings.tokenizer)
            fleet.close()


def _settings(settings: Settings) -> list[Check]:
    checks = [Check("ok", "config", f"{len(settings.backends)} backend(s), --steer {settings.steer}")]
    if not is_loopback(settings.host):
        if not settings.guarded:
            checks.append(Check("advice", "config", "anyone who reaches the port can use the models", "Set --api-key."))
        if settings.admin_key is None:
            checks.append(Check("advice", "config", "the admin API and dashboard are off", "Set --admin-key."))
    if settings.state_dir and not _can_create(settings.state_dir):
        checks.append(
            Check("problem", "config", f"cannot write in {settings.state_dir}", "Choose another --state-dir.")
        )
    if (folder := settings.checkpoint_dir) and not (folder.is_dir() and _can_create(folder)):
        fix = "Give --checkpoint-dir the engines' --slot-save-path, or leave it out."
        checks.append(Check("problem", "config", f"{folder} is not a writable folder", fix))
    return checks


def _can_create(folder: Path) -> bool:
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


async def _redis(settings: Settings) -> Check:
    assert settings.redis is not None
    meta = f"{{{settings.redis_prefix}}}:meta"
    try:
        async with (
            connected(settings.redis, settings.connect_timeout) as connection,
            asyncio.timeout(settings.connect_timeout),
        ):
            client: Any = connection
            version, stored = await client.eval(
                "return {redis.REDIS_VERSION or '', redis.call('HGET', KEYS[1], 'version') or ''}", 1, meta
            )
    except REDIS_ERRORS as error:
        cause = str(error) or type(error).__name__
        return Check("problem", "redis", f"{settings.redis} cannot be used: {cause}", "Check --redis.")
    if not version:
        return Check("problem", "redis", f"{settings.redis} is too old", "Use Redis 7 or later, or Valkey.")
    if stored.isdigit() and int(stored) > VERSION:
        return Check("problem", "redis", "a later release keeps its state here", "Upgrade, or change --redis-prefix.")
    return Check("ok", "redis", f"{settings.redis} runs scripts, as version {version.decode()}")


async def _probe(backend: Backend, settings: Settings) -> Check:
    try:
        async with asyncio.timeout(settings.probe_timeout):
            found = await probe(backend.link, backend.settings)
    except NotReady as error:
        return Check("problem", backend.name, f"is not ready: {error}", "Wait until its model has loaded.")
    except NETWORK_ERRORS as error:
        fix = f"Start it, or correct its URL ({backend.settings.url})."
        return Check("problem", backend.name, f"does not answer ({type(error).__name__})", fix)
    if found.wants_key:
        return Check("problem", backend.name, "wants a key", "Set `key` in its [[backend]] table.")
    backend.engine, backend.description, backend.health = found.engine, found.description, Health.UP
    models = ", ".join(card["id"] for card in found.description.cards) or "any model"
    slots = f" in {slots} slot(s)" if (slots := found.description.slots) else ""
    return Check("ok", backend.name, f"{found.engine.name}, serving {models}{slots}")


async def _abilities(backend: Backend, settings: Settings, vaults: list[Vault] | None) -> list[Check]:
    """With `vaults`, it is tried: that overwrites one slot, and may leave a marker file."""
    engine, description = backend.engine, backend.description
    checks: list[Check] = []
    unable = None
    if isinstance(engine, Saving) and description and (vaults is not None or not description.asleep):
        try:
            async with asyncio.timeout(PATIENCE):
                if not await can_save(backend.link):
                    unable = "it has no folder for them"
                elif vaults is not None:
                    finding, vault = await engine.try_out(backend.link, backend.name, description, vaults)
                    unable = finding.reason
                    if vault:
                        shared = (
                            ", in a folder that another backend shares" if vault.id in {v.id for v in vaults} else ""
                        )
                        checks.append(
                            Check("ok", backend.name, f"saves {vault.sizes.per_token:,.0f} bytes a token{shared}")
                        )
                        vaults.append(vault)
        except (StepRefused, *NETWORK_ERRORS) as error:
            unable = f"asking it failed ({type(error).__name__})"
        if not unable and settings.steer != "store":
            checks.append(Check("advice", backend.name, "can save checkpoints", "Start Milepost with --steer store."))
    found = advice(backend, settings, unable, uncounted=False)
    return checks + [Check("advice", backend.name, each.title[0].lower() + each.title[1:], each.fix) for each in found]


async def _tokenizer(model: str, identifier: Identifier, spec: str) -> Check:
    subject = f"tokenizer for {model}" if model else "tokenizer"
    await asyncio.wait([asyncio.ensure_future(identifier.load())], timeout=PATIENCE)
    wanted, mode = spec.partition(":")[0], identifier.mode
    if wanted not in ("auto", mode):
        return Check("problem", subject, f"{spec} did not load, so Milepost would use {mode}", "Check --tokenizer.")
    if mode in ("engine", "hf"):
        return Check("ok", subject, f"{mode}, exact")
    return Check("advice", subject, f"{mode}, approximate", "For exact counts, use --tokenizer hf:NAME_OR_PATH.")
