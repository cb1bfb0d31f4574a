"""Serve TLS from a certificate that can be replaced while clients are connected."""

import ssl

from milepost.config import Settings
from milepost.config.errors import ConfigError


def load_certificate(settings: Settings) -> ssl.SSLContext | None:
    """Read --tls-cert and --tls-key, if they are set. This blocks, and raises ConfigError."""
    if settings.tls_cert is None:
        if settings.tls_key:
            raise ConfigError("--tls-key needs --tls-cert")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = " and ".join(str(path) for path in (settings.tls_cert, settings.tls_key) if path)
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError:
        message = f"--tls-cert: expected a PEM certificate and its own unencrypted key in {files}"
        raise ConfigError(message) from None
    except OSError as error:
        raise ConfigError(f"--tls-cert: cannot read {files}: {error.strerror}") from None
    return context


class Tls:
    """The certificate that new connections get.

    The port listens with the first context, which hands each new connection over to `current`.
    """

    def __init__(self, context: ssl.SSLContext) -> None:
        self.current = context
        context.sni_callback = self._hand_over  # it is called for a client that names no server too

    def _hand_over(
        self, connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _context: object
    ) -> None:
        connection.context = self.current
