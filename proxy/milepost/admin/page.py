"""The dashboard: one page with its style and script inline, and no data."""

from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files


@dataclass(frozen=True, slots=True)
class Dashboard:
    """The dashboard's page, and the Content-Security-Policy to send with it."""

    html: bytes
    policy: str  # lets only this style and script run, whatever a name on the page contains


def dashboard() -> Dashboard:
    """Assemble the dashboard from its three files."""
    folder = files(__package__) / "dashboard"
    html = (folder / "page.html").read_text("utf-8")
    style = (folder / "page.css").read_text("utf-8")
    script = (folder / "page.js").read_text("utf-8")
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    directives = (
        "default-src 'none'",
        f"style-src {_hash_source(style)}",
        f"script-src {_hash_source(script)}",
        "connect-src 'self'",
        "img-src data:",
        "frame-ancestors 'none'",
        "form-action 'none'",
    )
    return Dashboard(html.encode(), "; ".join(directives))


def _hash_source(text: str) -> str:
    """Return the term by which a Content-Security-Policy allows exactly this inline text."""
    digest = sha256(text.encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"
