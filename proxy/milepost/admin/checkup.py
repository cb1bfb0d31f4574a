"""What `milepost doctor` checks: the settings, Redis, each backend and each model's tokenizer.

Nothing here touches a slot unless a *trial* is asked for. A trial probes each backend's slot
files, which overwrites a slot and leaves a marker in the engine's folder.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from milepost.admin.advice import FIX_OTHER_FOLDER, engine_advice
from milepost.admin.key_file import FILE_NAME, find_key
from milepost.admin.probe_failures import explain_error, explain_refusal
from milepost.config import Settings
from milepost.config.backend_url import DNS
from milepost.config.errors import ConfigError
from milepost.config.settings import is_loopback
from milepost.core.protocols import SlotFolder, StepFailed
from milepost.core.slot_files import Capabilities, CompatGroup
from milepost.engines.base import NotReady
from milepost.engines.client import NETWORK_ERRORS, ClientSessions, open_sessions
from milepost.engines.detection import KEY_REFUSED_STATUSES, probe
from milepost.engines.paged import WHEN_EVENTS_PAY, PagedEngine
from milepost.fleet.discovery import look_up
from milepost.fleet.pools import Backend, Fleet, Health, Pool
from milepost.gateway.http.tls import load_certificate
from milepost.prompts import Identifier
from milepost.state.redis.connection import REDIS_ERRORS, connected
from milepost.state.wire import VERSION
from milepost.store.upkeep.probe import OTHER_FOLDER, mounted_folder, probe_files

CHECK_TIMEOUT = 60.0  # for a tokenizer to load, or a trial to end
LONG_LIST_BYTES = 1024**3  # of a slot's checkpoints, past which --ctx-checkpoints is worth lowering
ADVISED_CHECKPOINTS = 8
# Returns the version of Redis, and that of the format of the state which it holds.
VERSIONS_SCRIPT = "return {redis.REDIS_VERSION or '', redis.call('HGET', KEYS[1], 'version') or ''}"


@dataclass(frozen=True, slots=True)
class Check:
    """The outcome of one check, which is one line of the doctor's report."""

    level: Literal["ok", "advice", "problem"]
    subject: str
    message: str
    fix: str | None = None


async def checkup(settings: Settings, trial: bool) -> AsyncIterator[Check]:
    """Run every check, and yield each outcome as soon as it is known."""
    for check in await asyncio.to_thread(_check_settings, settings):
        yield check
    if settings.redis:
        yield await _check_redis(settings)

    trial_groups: list[CompatGroup] | None = None
    if trial:
        trial_groups = []
    with ThreadPoolExecutor(2) as executor:
        fleet = Fleet(lambda model, routes: Identifier(settings.tokenizer, model, routes, executor))
        async with open_sessions(settings.connect_timeout, settings.idle_timeout) as sessions:
            for check in await _add_backends(fleet, settings, sessions):
                yield check
            probes = await _probe_fleet(fleet, settings, sessions)
            for backend, probed in zip(fleet.backends.values(), probes, strict=True):
                yield probed
                folder = mounted_folder(settings, backend, executor)
                for check in await _check_abilities(backend, settings, trial_groups, folder):
                    yield check
            fleet.regroup()
            for pool in fleet.pools:
                if fleet.serving(pool):
                    yield await _check_tokenizer(pool.model, pool.identifier, settings.tokenizer)
                    for check in _check_events(pool):
                        yield check
            fleet.close()


def _check_settings(settings: Settings) -> list[Check]:
    """Check the admin key, the certificate and the folders. It blocks."""
    summary = f"{len(settings.backends)} backend(s), --steer {settings.steer}"
    checks = [Check("ok", "config", summary)]
    if settings.admin_key is None:
        checks += _check_admin_access(settings)
    try:
        load_certificate(settings)
    except ConfigError as mistake:
        checks.append(Check("problem", "config", str(mistake)))
    if settings.state_dir and not _can_write_in(settings.state_dir):
        message = f"cannot write in {settings.state_dir}"
        checks.append(Check("problem", "config", message, "Choose another --state-dir."))
    if folder := settings.checkpoint_dir:
        is_writable = folder.is_dir() and _can_write_in(folder)
        if not is_writable:
            message = f"{folder} is not a writable folder"
            checks.append(Check("problem", "config", message, FIX_OTHER_FOLDER))
    return checks


def _check_admin_access(settings: Settings) -> list[Check]:
    """Say how the admin API is reached when no key is set for it."""
    if not settings.guarded:
        if is_loopback(settings.host):
            return []
        return [
            Check("advice", "config", "the admin API and dashboard are off", "Set --admin-key.")
        ]
    checks = []
    if folder := settings.state_dir:
        if find_key(folder):
            message = f"the admin key is in {folder / FILE_NAME}"
        else:
            message = f"`milepost serve` will make an admin key in {folder / FILE_NAME}"
        checks.append(Check("ok", "config", message))
    if settings.redis:
        message = "replicas with different state folders make different admin keys"
        checks.append(Check("advice", "config", message, "Give them all one --admin-key."))
    return checks


def _can_write_in(folder: Path) -> bool:
    """Tell whether a folder is writable or, if it does not exist yet, could be made."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


async def _check_redis(settings: Settings) -> Check:
    """Check that Redis answers, runs scripts, and holds no state of a later release."""
    address = settings.redis
    assert address is not None
    meta_key = f"{{{settings.redis_prefix}}}:meta"
    try:
        async with (
            connected(address, settings.connect_timeout) as connection,
            asyncio.timeout(settings.connect_timeout),
        ):
            client: Any = connection
            redis_version, stored_format = await client.eval(VERSIONS_SCRIPT, 1, meta_key)
    except REDIS_ERRORS as error:
        message = f"{address} cannot be used: {_cause(error)}"
        return Check("problem", "redis", message, "Check --redis.")
    if not redis_version:
        fix = "Use Redis 7 or later, or Valkey."
        return Check("problem", "redis", f"{address} is too old", fix)
    if stored_format.isdigit() and int(stored_format) > VERSION:
        fix = "Upgrade, or change --redis-prefix."
        return Check("problem", "redis", "a later release keeps its state here", fix)
    return Check("ok", "redis", f"{address} runs scripts, as version {redis_version.decode()}")


async def _add_backends(fleet: Fleet, settings: Settings, sessions: ClientSessions) -> list[Check]:
    """Fill the fleet, and report the names that could not be looked up."""
    checks = []
    for configured in settings.backends:
        try:
            if configured.url.startswith(DNS):
                found = list(await look_up(configured))
            else:
                found = [configured]
            fleet.backends |= {member.name: Backend(member, sessions) for member in found}
        except OSError as error:
            fix = "Correct its URL, or start it."
            checks.append(Check("problem", configured.name, f"has no address ({error})", fix))
    return checks


async def _probe_fleet(fleet: Fleet, settings: Settings, sessions: ClientSessions) -> list[Check]:
    """Probe the servers, then add and probe their parts. Return a check for each, in order."""
    servers = list(fleet.backends.values())
    server_checks = await asyncio.gather(*(_probe(server, settings) for server in servers))
    parts = [Backend(part, sessions, server) for server in servers for part in server.parts]
    fleet.backends |= {part.name: part for part in parts}
    part_checks = await asyncio.gather(*(_probe(part, settings) for part in parts))
    return [*server_checks, *part_checks]


async def _probe(backend: Backend, settings: Settings) -> Check:
    """Ask a backend what it is. If it answers, fill in its engine and its health."""
    name = backend.name
    heard = asyncio.Event()
    try:
        async with asyncio.timeout(settings.probe_timeout):
            listing = await backend.client.call("/v1/models")
            if listing.status in KEY_REFUSED_STATUSES:
                return Check("problem", name, *explain_refusal(backend.settings, listing))
            heard.set()
            engine, info, _ = await probe(backend.engine)
    except NotReady as error:
        return Check("problem", name, f"is not ready: {error}", "Wait until its model has loaded.")
    except NETWORK_ERRORS as error:
        cause = explain_error(backend.settings, error, has_answered=heard.is_set())
        return Check("problem", name, *cause)

    backend.engine = engine
    engine.info = info
    backend.answered = True
    backend.health = Health.UP
    if backend.unloaded:
        backend.health = Health.UNLOADED
        return Check("ok", name, "is not loaded, so its slots and tokenizer were not checked")
    models = ", ".join(card["id"] for card in info.cards) or "any model"
    message = f"{engine.name}, serving {models}"
    if info.n_slots:
        message += f" in {info.n_slots} slot(s)"
    return Check("ok", name, message)


async def _check_abilities(
    backend: Backend,
    settings: Settings,
    trial_groups: list[CompatGroup] | None,
    folder: SlotFolder | None,
) -> list[Check]:
    """Check what a backend can do, and add the advice that applies to its engine."""
    checks, why_no_saves = await _check_saving(backend, settings, trial_groups, folder)
    if backend.answered:
        with suppress(*NETWORK_ERRORS):
            await asyncio.wait_for(backend.engine.examine(), CHECK_TIMEOUT)
    for finding in engine_advice(backend, settings, why_no_saves, lacks_counts=False):
        message = finding.title[0].lower() + finding.title[1:]
        checks.append(Check("advice", backend.name, message, finding.fix))
    return checks


async def _check_saving(
    backend: Backend,
    settings: Settings,
    trial_groups: list[CompatGroup] | None,
    folder: SlotFolder | None,
) -> tuple[list[Check], str | None]:
    """Check whether a backend can save checkpoints. Return the checks, and why not if it cannot.

    `trial_groups` is None unless this is a trial. It has the compat groups that were found so far,
    and this backend's is added to it.
    """
    checks: list[Check] = []
    driver = backend.engine.driver()
    if not driver or not backend.usable or backend.parts:
        return checks, None
    if backend.engine.info.asleep and trial_groups is None:
        return checks, None

    why_not: str | None = None
    try:
        async with asyncio.timeout(CHECK_TIMEOUT):
            if not await driver.can_save():
                why_not = "it has no folder for them"
            elif trial_groups is not None:
                capabilities, group = await probe_files(backend, trial_groups, folder, settings)
                why_not = capabilities.reason
                if group:
                    shared = any(group.id == earlier.id for earlier in trial_groups)
                    checks += _check_files(backend.name, capabilities, group, shared=shared)
                    trial_groups.append(group)
    except (StepFailed, TimeoutError) as error:
        why_not = f"asking it failed ({_cause(error)})"
    if not why_not and settings.steer != "store":
        fix = "Start Milepost with --steer store."
        checks.append(Check("advice", backend.name, "can save checkpoints", fix))
    return checks, why_not


def _check_files(
    name: str, capabilities: Capabilities, group: CompatGroup, *, shared: bool
) -> list[Check]:
    """Report what a trial has found out about the slot files of the named backend."""
    sizes = group.sizes
    message = f"saves {sizes.per_token:,.0f} bytes a token"
    if capabilities.resumes == "checkpoints":
        message += f" and {sizes.checkpoint:,} a checkpoint"
    if shared:
        message += ", in a folder that another backend shares"
    checks = [Check("ok", name, message)]

    if capabilities.other_folder:
        checks.append(Check("problem", name, OTHER_FOLDER, FIX_OTHER_FOLDER))
    list_bytes = capabilities.max_checkpoints * sizes.checkpoint
    if list_bytes > LONG_LIST_BYTES and capabilities.max_checkpoints > ADVISED_CHECKPOINTS:
        message = f"a full list of checkpoints adds {list_bytes / 1e9:.1f} GB to a save"
        fix = (
            f"Start it with --ctx-checkpoints {ADVISED_CHECKPOINTS}, "
            "and repeat that in its [[backend]] table."
        )
        checks.append(Check("advice", name, message, fix))
    return checks


async def _check_tokenizer(model: str, identifier: Identifier, spec: str) -> Check:
    """Load a model's tokenizer, and say whether it is the one in `spec`, and is exact."""
    subject = "tokenizer"
    if model:
        subject += f" for {model}"
    await asyncio.wait([asyncio.ensure_future(identifier.load())], timeout=CHECK_TIMEOUT)
    wanted_mode, _, _ = spec.partition(":")
    mode = identifier.mode
    if wanted_mode not in ("auto", mode):
        message = f"{spec} did not load, so Milepost would use {mode}"
        return Check("problem", subject, message, "Check --tokenizer.")
    if identifier.learns:
        return Check("ok", subject, "engine, learnt behind each request")
    if mode in ("engine", "hf"):
        return Check("ok", subject, f"{mode}, exact")
    fix = "For exact counts, use --tokenizer hf:NAME_OR_PATH."
    return Check("advice", subject, f"{mode}, approximate", fix)


def _check_events(pool: Pool) -> list[Check]:
    """Name the backends whose KV events cannot show a conversation that is new to Milepost.

    That takes a prompt's tokens before it is routed, which only a local tokenizer gives.
    """
    if not pool.identifier.learns:
        return []
    message = "its KV events cost a call for each request, and spare little or no prefill"
    return [
        Check("advice", backend.name, message, WHEN_EVENTS_PAY)
        for backend in pool.backends
        if isinstance(backend.engine, PagedEngine) and backend.engine.event_source
    ]


def _cause(error: BaseException) -> str:
    """Return an error's message, or its class's name if it has none."""
    return str(error) or type(error).__name__
