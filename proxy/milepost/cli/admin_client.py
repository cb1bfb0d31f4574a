"""Call the admin API of a running Milepost, for `status`, `doctor` and `cache`."""

import hashlib
import ssl
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from milepost.config.errors import ConfigError

READ_TIMEOUT = 15  # seconds
DELETE_TIMEOUT = 300  # a deletion waits for a save that is in progress

Json = dict[str, Any]


class Fault(Enum):
    """Why a call has failed. Each command has its own advice on these."""

    SILENT = "nothing answers at {url}"
    UNTRUSTED = "{url} has a certificate that is not trusted"
    CLOSED = "{url} closed the connection"
    FOREIGN = "{url} does not answer like Milepost"
    NEEDS_KEY = "{url} needs its admin key"
    REFUSED = "{reason}"  # in Milepost's own words


class CallFailed(Exception):
    """A call to the admin API has failed. The message says why, but not what to do about it."""

    def __init__(self, fault: Fault, url: str, reason: str = "") -> None:
        super().__init__(fault.value.format(url=url, reason=reason))
        self.fault = fault


@dataclass(frozen=True, slots=True)
class AdminClient:
    """One Milepost's admin API. The methods raise CallFailed, or ConfigError for a bad file."""

    url: str
    key: str | None = field(default=None, repr=False)
    certificate: str | Path | None = None  # to trust, in place of the system's authorities

    async def stats(self) -> Json:
        """Return the answer of /admin/stats."""
        return await self._read("stats", "timeline")

    async def page(self, path: str) -> Json:
        """Return one page of a list. `path` follows /admin/, and may have a query."""
        return await self._read(path, "items")

    async def delete(self, path: str) -> None:
        """Delete something, unless it is gone already."""
        await self._call("DELETE", path, DELETE_TIMEOUT, (HTTPStatus.OK, HTTPStatus.NOT_FOUND))

    async def _read(self, path: str, expected_field: str) -> Json:
        body = await self._call("GET", path, READ_TIMEOUT, (HTTPStatus.OK,))
        if not isinstance(body, dict) or expected_field not in body:
            raise CallFailed(Fault.FOREIGN, self.url)
        return body

    async def _call(self, method: str, path: str, seconds: float, good: Collection[int]) -> object:
        """Return the body of an answer that has a `good` status."""
        try:
            status, body = await self._send(method, path, seconds)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise CallFailed(_fault_of(error), self.url) from None
        if status in good:
            return body
        if status == HTTPStatus.UNAUTHORIZED:
            raise CallFailed(Fault.NEEDS_KEY, self.url)
        match body:
            case {"error": {"message": str(reason)}} if status != HTTPStatus.NOT_FOUND:
                raise CallFailed(Fault.REFUSED, self.url, reason)
        raise CallFailed(Fault.FOREIGN, self.url)

    async def _send(self, method: str, path: str, seconds: float) -> tuple[int, object]:
        headers = {}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        trust: aiohttp.Fingerprint | bool = True
        if self.certificate:
            trust = _fingerprint(Path(self.certificate))
        url = f"{self.url}/admin/{path}"
        async with (
            aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(seconds)) as http,
            http.request(method, url, allow_redirects=False, ssl=trust) as response,
        ):
            return response.status, await response.json()


def _fault_of(error: Exception) -> Fault:
    """Name the fault behind the error of a call that got no usable answer."""
    match error:
        case aiohttp.ClientConnectorCertificateError() | aiohttp.ServerFingerprintMismatch():
            return Fault.UNTRUSTED
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientConnectorSSLError():
            return Fault.CLOSED
        case aiohttp.ContentTypeError() | ValueError():
            return Fault.FOREIGN
    return Fault.SILENT


def _fingerprint(path: Path) -> aiohttp.Fingerprint:
    """Return the fingerprint of a file's first certificate.

    That trusts it whoever signed it, and even if it does not name the address that is called.
    """
    try:
        text = path.read_text(errors="replace")
        start = text.index(ssl.PEM_HEADER)
        end = text.index(ssl.PEM_FOOTER)
        certificate = ssl.PEM_cert_to_DER_cert(text[start:end] + ssl.PEM_FOOTER)
        return aiohttp.Fingerprint(hashlib.sha256(certificate).digest())
    except OSError as error:
        raise ConfigError(f"--tls-cert: cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"--tls-cert: {path} holds no PEM certificate") from None
