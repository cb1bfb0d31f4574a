"""The dashboard: one page with its style and script inline, and no data."""

from base64 import b64encode
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable

SCRIPTS = ("format.js", "dom.js", "draw.js", "page.js")  # each uses only those before it


@dataclass(frozen=True, slots=True)
class Dashboard:
    """The dashboard's page, and the Content-Security-Policy to send with it."""

    html: bytes
    policy: str  # lets only this style and script run, whatever a name on the page contains


def dashboard() -> Dashboard:
    """Assemble the dashboard from its files, with whatever `sections/` adds to it."""
    folder = files(__package__) / "dashboard"
    html = (folder / "page.html").read_text("utf-8")
    sections = _texts_by_name(folder / "sections")
    styles = [(folder / "page.css").read_text("utf-8")]
    styles += [text for name, text in sections.items() if name.endswith(".css")]
    scripts = [(folder / name).read_text("utf-8") for name in SCRIPTS]
    # Each section has a block to itself, so that its names are its own.
    scripts += [f"{{\n{text}}}\n" for name, text in sections.items() if name.endswith(".js")]
    style = "\n".join(styles)
    script = "\n".join(['"use strict";', *scripts, "start();"])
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


def _texts_by_name(folder: Traversable) -> dict[str, str]:
    paths = sorted(folder.iterdir(), key=lambda path: path.name)
    return {path.name: path.read_text("utf-8") for path in paths}


def _hash_source(text: str) -> str:
    """Return the term by which a Content-Security-Policy allows exactly this inline text."""
    digest = sha256(text.encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"
