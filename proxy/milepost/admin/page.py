"""The dashboard: one page with its style and script inline, and no data."""

from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files


@dataclass(frozen=True, slots=True)
class Dashboard:
    html: bytes
    policy: str  # lets only this style and script run, whatever a name on the page contains


def dashboard() -> Dashboard:
    folder = files(__package__) / "dashboard"
    html, style, script = ((folder / name).read_text("utf-8") for name in ("page.html", "page.css", "page.js"))
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    sources = f"style-src {_digest(style)}; script-src {_digest(script)}; connect-src 'self'; img-src data:"
    return Dashboard(html.encode(), f"default-src 'none'; {sources}; frame-ancestors 'none'; form-action 'none'")


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
