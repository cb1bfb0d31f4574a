"""Say why a backend cannot be probed, and what to do about it, for `milepost doctor`.

Each title continues the backend's name, as in "gpu1: wants a key".
"""

from http import HTTPStatus

import aiohttp
from yarl import URL

from milepost.config import BackendSettings
from milepost.core.errors import Advice
from milepost.engines.client import Answer

FIX_KEY = "Set `key` in its [[backend]] table."
FIX_HOST = (
    "Allow that name on the server, as with Strata's allowed_hosts, "
    "or put the server's IP address in its URL."
)
FIX_SILENT = "It may be frozen or overloaded. See its own log, or raise --probe-timeout."
FIX_CERTIFICATE = "Use the name on its certificate, and set `ca-file` in its [[backend]] table."
FIX_TLS = "If it speaks plain HTTP, start its URL with http://."


def explain_refusal(backend: BackendSettings, answer: Answer) -> Advice:
    """Explain a 401 or a 403. The answer is never quoted, since it may repeat the key."""
    if answer.status == HTTPStatus.FORBIDDEN:
        host = backend.host or URL(backend.url).host
        if "host" in str(answer.body or answer.text).lower():
            return Advice(f"refuses to be called {host}", FIX_HOST)
        fix = f"It may want another key, or not answer to the name {host}. Its log should say."
        return Advice("forbids Milepost's calls (403)", fix)
    if backend.key:
        return Advice("refuses the key that it is sent", "Correct `key` in its [[backend]] table.")
    return Advice("wants a key", FIX_KEY)


def explain_error(backend: BackendSettings, error: BaseException, *, has_answered: bool) -> Advice:
    """Explain a probe that ended in an error. With `has_answered`, its first call had succeeded."""
    name = type(error).__name__
    if has_answered:
        return Advice(f"lists its models, but fails its health check ({name})", FIX_SILENT)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return Advice("has a certificate that is not trusted", FIX_CERTIFICATE)
    if isinstance(error, aiohttp.ClientSSLError):
        return Advice("does not speak TLS", FIX_TLS)
    return Advice(f"does not answer ({name})", f"Start it, or correct its URL ({backend.url}).")
