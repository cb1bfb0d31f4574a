"""A running proxy, which its command can wait for and give new settings."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from milepost.admin.key_file import ensure_key
from milepost.app.storage import store_limits
from milepost.clock import wait_until
from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.config.settings import OPTIONS, is_loopback
from milepost.fleet.membership import Membership
from milepost.gateway.context import Context
from milepost.gateway.failures.waiting import is_ready
from milepost.gateway.http.tls import Tls, load_certificate
from milepost.store.jobs import Job

# These settings are built into the port, the state or the connections to the backends.
NEED_A_RESTART = frozenset(
    {"host", "port", "tokenizer", "steer", "state-dir", "checkpoint-dir", "record", "max-chains"}
    | {"redis", "redis-prefix", "redis-timeout", "claim-period", "connect-timeout", "idle-timeout"}
    | {"otlp-endpoint", "ram-dir"}
)


@dataclass(frozen=True, slots=True)
class Proxy:
    """A running Milepost, as the command that started it sees it."""

    url: str
    context: Context
    membership: Membership
    tls: Tls | None

    async def ready(self) -> None:
        """Wait until the backends are probed, the other replicas heard and tokenizers loaded."""
        await self.context.startup.ready.wait()

    async def backend_up(self) -> None:
        """Wait until a backend can serve."""
        await self.ready()
        await wait_until(lambda: is_ready(self.context.fleet))

    def note_engine_exit(self, status: int | None = None) -> None:
        """Forget the backends' caches now, since a quick restart could fall between two probes.

        `status` is the engine's exit status, negative for a signal. It tells a crash from a kill.
        """
        for backend in list(self.context.fleet.backends.values()):
            self.context.monitor.ended(backend, status)

    async def reconfigure(self, new: Settings) -> tuple[list[str], list[str]]:
        """Take new settings, and return the keys that changed and those that need a restart.

        Raises ConfigError, and then changes nothing.
        """
        old = self.context.settings
        drops_key = old.guarded and not new.guarded
        if drops_key and old.host != new.host and not is_loopback(old.host):
            message = f"clients would need no key on {old.host}, since a new host needs a restart"
            raise ConfigError(message)
        certificate = await asyncio.to_thread(load_certificate, new)
        new = await with_admin_key(new, old.state_dir)
        fixed = NEED_A_RESTART
        if self.tls and certificate:
            self.tls.current = certificate
        else:  # TLS cannot be turned on or off while the port is open
            fixed |= {"tls-cert", "tls-key"}

        values: dict[str, object] = {}
        applied: list[str] = []
        postponed: list[str] = []
        for option in OPTIONS:
            value = getattr(new, option.field)
            if value == getattr(old, option.field):
                continue
            if option.key in fixed:
                postponed.append(option.key)
            else:
                applied.append(option.key)
                values[option.field] = value
        self.update(**values)
        return applied, postponed

    def update(self, **fields: object) -> None:
        """Change the shared settings in one step, and tell the parts that depend on them."""
        context = self.context
        settings = context.settings
        if all(getattr(settings, name) == value for name, value in fields.items()):
            return
        for name, value in fields.items():
            setattr(settings, name, value)
        context.queue.configure(settings)
        self.membership.follow()
        store = context.state.ledger.store
        if store and context.maintenance:
            store.limits = replace(store_limits(settings), owns_memory=store.limits.owns_memory)
            if store.catalogue.size > store.limits.budget:
                for backend in context.fleet.serving(None):
                    context.maintenance.soon(backend, Job.PURGE)


async def with_admin_key(settings: Settings, folder: Path | None) -> Settings:
    """Return a copy of the settings, with an admin key if clients need a key."""
    key = settings.admin_key
    if settings.guarded and key is None:
        key = await asyncio.to_thread(ensure_key, folder)
    return replace(settings, admin_key=key)
