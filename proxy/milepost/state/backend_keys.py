"""Seal the key of a backend that was added at run time, so that whoever reads Redis or the orders cannot read it.

Replicas need share no secret. Each has one or two identities, which are key pairs: one from a secret in its state
folder, and one from its admin key. A stored table has `sealed-key` in place of `key`, which holds the key once for
each identity, by its public half. A replica that can open none lists its own with nothing beside them, and any replica
that has the key fills those in. So replicas with the same admin key or state folder need no other to be running.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from milepost.private_files import ensure_secret
from milepost.state.overrides import Override

SECRET_FILE = "backend-secret"
SEALED = "sealed-key"
WANTED = ""
MAX_IDENTITIES = 128  # for each backend; the oldest goes, and is listed again if its replica still runs
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)

Table = dict[str, Any]


class Keyring:
    """One replica's identities."""

    def __init__(self, identities: Sequence[X25519PrivateKey]) -> None:
        self._identities = {identity.public_key().public_bytes_raw().hex(): identity for identity in identities}

    def opened(self, stored: Table) -> Table | None:
        """Return a stored table with its `key`, or None if no other replica has sealed that for this one yet."""
        table = {name: value for name, value in stored.items() if name != SEALED}
        if SEALED not in stored:
            return table
        for public, identity in self._identities.items():
            with suppress(InvalidTag, KeyError, ValueError, TypeError):
                key = SUITE.decrypt(bytes.fromhex(stored[SEALED][public]), identity, _purpose(stored))
                return table | {"key": key.decode()}
        return None

    def sealed(self, stored: Table) -> Table:
        """Return a table as it should be stored: sealed for every identity that wants it, or asking for this one's."""
        if not _has_key(stored):
            return stored
        boxes = dict(stored.get(SEALED, {}))
        for public in self._identities:
            boxes.setdefault(public, WANTED)
        if table := self.opened(stored):
            boxes = {public: box or _seal(table, public) for public, box in boxes.items()}
        others = {name: value for name, value in stored.items() if name != "key"}
        return others | {SEALED: dict(list(boxes.items())[-MAX_IDENTITIES:])}

    def resealed(self, override: Override) -> Override:
        """Return an override that only just outranks this one, if its table should change. A later removal stands."""
        stored = keyed_table(override)
        if stored is None or (table := self.sealed(stored)) == stored:
            return override
        return replace(override, value=json.dumps(table), at=math.nextafter(override.at, math.inf))


@lru_cache(maxsize=8)
def load_keyring(folder: Path | None, admin_key: str | None) -> Keyring:
    """Return this replica's identities. It blocks, since an admin key may be weak and so is hashed slowly."""
    seeds = [hashlib.sha256(ensure_secret(folder, SECRET_FILE).encode()).digest()]
    if admin_key:
        seeds.append(
            hashlib.scrypt(admin_key.encode(), salt=SEALED.encode(), n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
        )
    return Keyring([X25519PrivateKey.from_private_bytes(seed) for seed in seeds])


def keyed_table(override: Override) -> Table | None:
    """Return the table of an added backend that has a key, sealed or as release 0.2 stored it."""
    if override.kind != "member" or not isinstance(override.value, str):
        return None
    try:
        table = json.loads(override.value)
    except ValueError:
        return None
    return table if isinstance(table, dict) and _has_key(table) else None


def _has_key(table: Mapping[str, Any]) -> bool:
    return isinstance(table.get("key"), str) or isinstance(table.get(SEALED), dict)


def _seal(table: Table, public: str) -> str:
    try:
        recipient = X25519PublicKey.from_public_bytes(bytes.fromhex(public))
        return SUITE.encrypt(table["key"].encode(), recipient, _purpose(table)).hex()
    except ValueError:  # it is no public key
        return WANTED


def _purpose(table: Table) -> bytes:
    """Tie a sealed key to its backend's URL, so that it is never sent to another."""
    return ascii(table.get("url")).encode()
