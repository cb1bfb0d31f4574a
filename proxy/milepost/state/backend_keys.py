"""Encrypt the API key of a backend that was added at run time, for Redis and the orders file.

Replicas need share no secret. Each has one or two *identities*, which are key pairs: one comes from
a secret in its state folder, and one from its admin key.

A backend's settings are stored as a *table*. In place of `key`, a stored table has `sealed-key`,
which maps each identity's public key to a *box*: the backend's key, encrypted for that identity.

A replica that can open no box adds its own public keys with empty boxes, and any replica that has
the key fills those in. Replicas with the same admin key or state folder share an identity, so they
need no other replica to be running.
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
EMPTY_BOX = ""  # asks any replica that has the key to fill it
# For each backend. The oldest is dropped, and adds itself again if its replica still runs.
MAX_IDENTITIES = 128
SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)

Table = dict[str, Any]


class Keyring:
    """One replica's identities, with which it opens and seals backends' keys."""

    def __init__(self, identities: Sequence[X25519PrivateKey]) -> None:
        self._identities: dict[str, X25519PrivateKey] = {}  # by their public keys, in hex
        for identity in identities:
            public_key = identity.public_key().public_bytes_raw().hex()
            self._identities[public_key] = identity

    def opened(self, stored: Table) -> Table | None:
        """Return a table with its `key` in the clear, or None if no box is for this replica yet."""
        table = _without(stored, SEALED)
        if SEALED not in stored:
            return table
        for public_key, identity in self._identities.items():
            with suppress(InvalidTag, KeyError, ValueError, TypeError):  # missing, empty or damaged
                box = bytes.fromhex(stored[SEALED][public_key])
                key = SUITE.decrypt(box, identity, _bound_url(stored))
                return table | {"key": key.decode()}
        return None

    def sealed(self, stored: Table) -> Table:
        """Return a table as it should be stored, with a box for each of this replica's identities.

        If this replica has the backend's key, it fills every empty box, other replicas' included.
        """
        if not _has_key(stored):
            return stored
        boxes = dict(stored.get(SEALED, {}))
        for public_key in self._identities:
            boxes.setdefault(public_key, EMPTY_BOX)
        opened = self.opened(stored)
        if opened:
            for public_key, box in boxes.items():
                if not box:
                    boxes[public_key] = _seal(opened, public_key)
        newest_boxes = dict(list(boxes.items())[-MAX_IDENTITIES:])
        return _without(stored, "key") | {SEALED: newest_boxes}

    def resealed(self, override: Override) -> Override:
        """Return an override with its table sealed, or the same override if that changes nothing.

        The new one is later by the least possible time, so a later removal of the backend stands.
        """
        stored = keyed_table(override)
        if stored is None:
            return override
        sealed = self.sealed(stored)
        if sealed == stored:
            return override
        return replace(override, value=json.dumps(sealed), at=math.nextafter(override.at, math.inf))


@lru_cache(maxsize=8)
def load_keyring(folder: Path | None, admin_key: str | None) -> Keyring:
    """Return this replica's keyring. This blocks: an admin key may be weak, so is hashed slowly."""
    secret = ensure_secret(folder, SECRET_FILE)
    seeds = [hashlib.sha256(secret.encode()).digest()]
    if admin_key:
        seed = hashlib.scrypt(
            admin_key.encode(),
            salt=SEALED.encode(),
            n=2**15,
            r=8,
            p=1,
            maxmem=2**26,
            dklen=32,
        )
        seeds.append(seed)
    return Keyring([X25519PrivateKey.from_private_bytes(seed) for seed in seeds])


def keyed_table(override: Override) -> Table | None:
    """Return the table of an override that adds a backend with a key, or None for any other.

    The key may be sealed, or in the clear as release 0.2 stored it.
    """
    if override.kind != "member" or not isinstance(override.value, str):
        return None
    try:
        table = json.loads(override.value)
    except ValueError:
        return None
    if isinstance(table, dict) and _has_key(table):
        return table
    return None


def _has_key(table: Mapping[str, Any]) -> bool:
    return isinstance(table.get("key"), str) or isinstance(table.get(SEALED), dict)


def _without(table: Table, field: str) -> Table:
    return {name: value for name, value in table.items() if name != field}


def _seal(table: Table, public_key: str) -> str:
    """Return a box that holds the table's key, or an empty one if the public key is malformed."""
    try:
        recipient = X25519PublicKey.from_public_bytes(bytes.fromhex(public_key))
        return SUITE.encrypt(table["key"].encode(), recipient, _bound_url(table)).hex()
    except ValueError:
        return EMPTY_BOX


def _bound_url(table: Table) -> bytes:
    """Return the URL to which a box is tied, so that its key is never sent to another backend."""
    return ascii(table.get("url")).encode()
