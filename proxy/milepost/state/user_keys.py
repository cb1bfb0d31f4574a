"""Users' keys: those in the settings, and those that the admin API has made, less the revoked.

A made key is kept as an override that holds its hash. It has 256 random bits, so a fast hash is as
safe as a slow one. A key is looked up by its hash too, so the time taken tells nothing of it.
"""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec

from milepost.config import Settings
from milepost.config.errors import ConfigError
from milepost.state.overrides import MAX_OVERRIDES, Override, Overrides

PREFIX = "mp-"  # of every made key
ID_LENGTH = 16  # hexadecimal digits
# The value of an override on a key of the settings. A mere withdrawal could be forgotten.
REVOKED = "revoked"
MAX_KEYS = MAX_OVERRIDES // 2  # which leaves room to remember as many revoked ones


class UserKey(msgspec.Struct, frozen=True):
    """A user's key, known by its hash. A made one is stored under these fields' names."""

    user: str
    tenant: str
    sha256: str
    created: float | None = None  # None for a key of the settings

    @property
    def id(self) -> str:
        """Return the name by which the admin API knows the key."""
        return self.sha256[:ID_LENGTH]


class UserKeys:
    """The keys that are valid now. It follows the settings and the overrides."""

    def __init__(self, settings: Settings, overrides: Overrides) -> None:
        self._settings = settings
        self._overrides = overrides
        # What `_by_hash` was worked out from.
        self._users = settings.users
        self._revision = -1
        self._by_hash: dict[str, UserKey] = {}

    @property
    def have_existed(self) -> bool:
        """Tell whether any user has had a key. What a revoked user has stored stays private."""
        return bool(self._settings.users or self._overrides.of("key"))

    def find(self, key: str) -> UserKey | None:
        """Return the valid key that a caller has shown, or None."""
        return self.by_hash().get(hash_of(key))

    def may_be_new(self, key: str) -> bool:
        """Tell whether a key looks like a made one, and has been neither made nor revoked here."""
        if not key.startswith(PREFIX):
            return False
        return hash_of(key)[:ID_LENGTH] not in self._overrides.of("key")

    def by_hash(self) -> Mapping[str, UserKey]:
        """Return the valid keys, by their hashes."""
        users = self._settings.users
        if users is not self._users or self._overrides.revision != self._revision:
            self._users = users
            self._revision = self._overrides.revision
            keys = made_keys(self._overrides.of("key").values())
            keys += [UserKey(user.name, user.tenant, hash_of(user.key)) for user in users]
            self._by_hash = {
                key.sha256: key for key in keys if self._overrides.value("key", key.id) != REVOKED
            }
        return self._by_hash


def new_key() -> str:
    """Return a random key."""
    return PREFIX + secrets.token_hex(32)


def hash_of(key: str) -> str:
    """Return a key's hash. The key may be any text that a header can hold."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest()


def made_keys(overrides: Iterable[Override]) -> list[UserKey]:
    """List the keys that overrides of the kind `key` make."""
    keys = []
    for override in overrides:
        if isinstance(override.value, str):
            with suppress(ValueError):  # it is `REVOKED`, or damaged
                keys.append(msgspec.json.decode(override.value, type=UserKey))
    return keys


def refuse_to_open(settings: Settings, stored: Iterable[Override]) -> None:
    """Raise ConfigError if made keys stand, while the settings would let anyone in."""
    if not settings.guarded and made_keys(stored):
        raise ConfigError(
            "users have keys from the admin API, but clients would need none; "
            "add --require-key, and leave it out only once those keys are revoked"
        )
