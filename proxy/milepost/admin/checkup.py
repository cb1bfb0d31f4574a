"""What `milepost doctor` checks. Nothing here touches a slot unless a trial is asked for."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from milepost.admin.advice import SAME_FOLDER, advice
from milepost.admin.key_file import FILE_NAME, find_key
from milepost.config import Settings
from milepost.config.backend_url import DNS
from milepost.config.errors import ConfigError
from milepost.config.settings import is_loopback
from milepost.core.protocols import SlotFolder, StepFailed
from milepost.core.slot_files import Capabilities, CompatGroup
from milepost.engines.base import NotReady
from milepost.engines.client import NETWORK_ERRORS, ClientSessions, open_sessions
from milepost.engines.probe import probe
from milepost.fleet.discovery import look_up
from milepost.fleet.pools import Backend, Fleet, Health
from milepost.gateway.tls import load_certificate
from milepost.prompts import Identifier
from milepost.state.redis.connection import REDIS_ERRORS, connected
from milepost.state.wire import VERSION
from milepost.store.upkeep.probe import OTHER_FOLDER, mounted_folder, probe_files

PATIENCE = 60.0  # for a tokenizer to load, or a trial to end
LONG_LIST_BYTES = 1024**3  # of checkpoints in a slot, past which --ctx-checkpoints is worth lowering
FEWER_CHECKPOINTS = 8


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
            for check in await _add_backends(fleet, settings, sessions):
                yield check
            groups: list[CompatGroup] = []
            probes = await asyncio.gather(*(_probe(backend, settings) for backend in fleet.backends.values()))
            parts = [Backend(each, sessions, server) for server in fleet.backends.values() for each in server.parts]
            fleet.backends |= {part.name: part for part in parts}
            probes += await asyncio.gather(*(_probe(part, settings) for part in parts))
            for backend, probed in zip(fleet.backends.values(), probes, strict=True):
                yield probed
                folder = mounted_folder(settings, backend, executor)
                for check in await _abilities(backend, settings, groups if trial else None, folder):
                    yield check
            fleet.regroup()
            for pool in fleet.pools:
                if fleet.serving(pool):
                    yield await _tokenizer(pool.model, pool.identifier, settings.tokenizer)
            fleet.close()


async def _add_backends(fleet: Fleet, settings: Settings, sessions: ClientSessions) -> list[Check]:
    """Fill the fleet, and report the names that could not be looked up."""
    checks = []
    for given in settings.backends:
        try:
            found = await look_up(given) if given.url.startswith(DNS) else [given]
            fleet.backends |= {each.name: Backend(each, sessions) for each in found}
        except OSError as error:
            checks.append(Check("problem", given.name, f"has no address ({error})", "Correct its URL, or start it."))
    return checks


def _settings(settings: Settings) -> list[Check]:
    checks = [Check("ok", "config", f"{len(settings.backends)} backend(s), --steer {settings.steer}")]
    if settings.admin_key is None:
        checks += _admin_key(settings)
    try:
        load_certificate(settings)
    except ConfigError as mistake:
        checks.append(Check("problem", "config", str(mistake)))
    if settings.state_dir and not _can_create(settings.state_dir):
        checks.append(
            Check("problem", "config", f"cannot write in {settings.state_dir}", "Choose another --state-dir.")
        )
    if (folder := settings.checkpoint_dir) and not (folder.is_dir() and _can_create(folder)):
        checks.append(Check("problem", "config", f"{folder} is not a writable folder", SAME_FOLDER))
    return checks


def _admin_key(settings: Settings) -> list[Check]:
    """Say how the admin API is reached when no key is set for it."""
    if not settings.guarded:
        off = Check("advice", "config", "the admin API and dashboard are off", "Set --admin-key.")
        return [] if is_loopback(settings.host) else [off]
    checks = []
    if folder := settings.state_dir:
        where = "the admin key is in" if find_key(folder) else "`milepost serve` will make an admin key in"
        checks.append(Check("ok", "config", f"{where} {folder / FILE_NAME}"))
    if settings.redis:
        message = "replicas with different state folders make different admin keys"
        checks.append(Check("advice", "config", message, "Give them all one --admin-key."))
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
            engine, info, wants_key = await probe(backend.engine)
    except NotReady as error:
        return Check("problem", backend.name, f"is not ready: {error}", "Wait until its model has loaded.")
    except NETWORK_ERRORS as error:
        fix = f"Start it, or correct its URL ({backend.settings.url})."
        return Check("problem", backend.name, f"does not answer ({type(error).__name__})", fix)
    if wants_key:
        return Check("problem", backend.name, "wants a key", "Set `key` in its [[backend]] table.")
    backend.engine, engine.info, backend.answered, backend.health = engine, info, True, Health.UP
    if backend.unloaded:
        backend.health = Health.UNLOADED
        return Check("ok", backend.name, "is not loaded, so its slots and tokenizer were not checked")
    models = ", ".join(card["id"] for card in info.cards) or "any model"
    slots = f" in {info.n_slots} slot(s)" if info.n_slots else ""
    return Check("ok", backend.name, f"{engine.name}, serving {models}{slots}")


async def _abilities(
    backend: Backend, settings: Settings, groups: list[CompatGroup] | None, folder: SlotFolder | None
) -> list[Check]:
    """Check what a backend can do. With `groups` its files are probed, which overwrites a slot and leaves a marker."""
    driver = backend.engine.driver()
    checks: list[Check] = []
    unable = None
    if driver and backend.usable and not backend.parts and (groups is not None or not backend.engine.info.asleep):
        try:
            async with asyncio.timeout(PATIENCE):
                if not await driver.can_save():
                    unable = "it has no folder for them"
                elif groups is not None:
                    capabilities, group = await probe_files(backend, groups, folder, settings)
                    unable = capabilities.reason
                    if group:
                        checks += _files(backend.name, capabilities, group, shared=group.id in {g.id for g in groups})
                        groups.append(group)
        except (StepFailed, TimeoutError) as error:
            unable = f"asking it failed ({str(error) or type(error).__name__})"
        if not unable and settings.steer != "store":
            checks.append(Check("advice", backend.name, "can save checkpoints", "Start Milepost with --steer store."))
    if backend.answered:
        with suppress(*NETWORK_ERRORS):
            await asyncio.wait_for(backend.engine.examine(), PATIENCE)
    found = advice(backend, settings, unable, uncounted=False)
    return checks + [Check("advice", backend.name, each.title[0].lower() + each.title[1:], each.fix) for each in found]


def _files(name: str, capabilities: Capabilities, group: CompatGroup, shared: bool) -> list[Check]:
    sizes = group.sizes
    saves = f"saves {sizes.per_token:,.0f} bytes a token"
    if capabilities.resumes == "checkpoints":
        saves += f" and {sizes.checkpoint:,} a checkpoint"
    checks = [Check("ok", name, saves + ", in a folder that another backend shares" * shared)]
    if capabilities.other_folder:
        checks.append(Check("problem", name, OTHER_FOLDER, SAME_FOLDER))
    full_list = capabilities.max_checkpoints * sizes.checkpoint
    if full_list > LONG_LIST_BYTES and capabilities.max_checkpoints > FEWER_CHECKPOINTS:
        fix = f"Start it with --ctx-checkpoints {FEWER_CHECKPOINTS}, and repeat that in its [[backend]] table."
        checks.append(Check("advice", name, f"a full list of checkpoints adds {full_list / 1e9:.1f} GB to a save", fix))
    return checks


async def _tokenizer(model: str, identifier: Identifier, spec: str) -> Check:
    subject = f"tokenizer for {model}" if model else "tokenizer"
    await asyncio.wait([asyncio.ensure_future(identifier.load())], timeout=PATIENCE)
    wanted, mode = spec.partition(":")[0], identifier.mode
    if wanted not in ("auto", mode):
        return Check("problem", subject, f"{spec} did not load, so Milepost would use {mode}", "Check --tokenizer.")
    if identifier.learns:
        return Check("ok", subject, "engine, learnt behind each request")
    if mode in ("engine", "hf"):
        return Check("ok", subject, f"{mode}, exact")
    return Check("advice", subject, f"{mode}, approximate", "For exact counts, use --tokenizer hf:NAME_OR_PATH.")
