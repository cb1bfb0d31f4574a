"""Tell which weights computed a state: by their files, the server's flags and mlx-lm's version.

A file counts by its inode, size and change time, which no program can set back. So a model that is
edited, replaced or downloaded again has another *identity*.
"""

import hashlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SUFFIXES = (".safetensors", ".json", ".py")  # of the files that a model or an adapter is made from
# The flags that change no state, and those whose files are counted instead. Any other counts.
HARMLESS_FLAGS = """
    model adapter_path draft_model host port allowed_origins log_level num_draft_tokens temp top_p
    top_k min_p max_tokens chat_template chat_template_args use_default_chat_template
    decode_concurrency prompt_concurrency prefill_step_size prompt_cache_size prompt_cache_bytes
""".split()  # noqa: SIM905
UNKNOWN = "unknown"  # starts an identity that nothing else will ever have

ModelKey = Sequence[str | None]  # the names of a model, its adapter and its draft model
Versions = dict[Path, tuple[int, int, int]]


@dataclass(frozen=True)
class Identifier:
    """Works out identities for one server. The methods block."""

    version: str  # mlx-lm's, since nothing promises that another reads a state in the same way
    flags: Mapping[str, object]
    downloaded: Callable[[str], Path]  # returns a repository's folder, or raises if it has none

    def versions(self, key: ModelKey) -> list[Versions] | None:
        """Read the versions of the files of each name in a key, or None if some are missing."""
        try:
            return [self._versions_of(name) for name in key]
        except Exception:  # the Hub's client raises several kinds
            return None

    def identity(self, key: ModelKey, before_loading: list[Versions] | None = None) -> str:
        """Return a key's identity. If a file changed while it was loaded, that is unknown."""
        now = self.versions(key)
        if now is None or _has_changed(before_loading or [], now):
            return f"{UNKNOWN}-{secrets.token_hex(16)}"
        files = [[(path.name, found[path]) for path in sorted(found)] for found in now]
        flags = sorted(item for item in self.flags.items() if item[0] not in HARMLESS_FLAGS)
        return hashlib.sha256(repr((self.version, files, flags)).encode()).hexdigest()[:32]

    def _versions_of(self, name: str | None) -> Versions:
        if name is None:
            return {}
        folder = Path(name)
        if not folder.exists():
            folder = self.downloaded(name)
        statuses = {path: path.stat() for path in folder.iterdir() if path.suffix in SUFFIXES}
        return {
            path: (status.st_ino, status.st_size, status.st_ctime_ns)
            for path, status in statuses.items()
        }


def _has_changed(before: Sequence[Versions], now: Sequence[Versions]) -> bool:
    """Tell whether a file that was there has another version. Loading may download new ones."""
    for old, new in zip(before, now, strict=False):
        if any(new[path] != old[path] for path in old.keys() & new.keys()):
            return True
    return False
