"""Start the server behind the key, with slots if it has a folder for them and passes the trial."""

import os
import secrets
import sys
from pathlib import Path
from typing import NoReturn

from .protocol import FOLDER_VARIABLE, KEY_VARIABLE, Status
from .routes import Routes, Saver

PLAIN_VARIABLE = "MILEPOST_RUN_PLAIN"  # why the start before this one could not save


def main() -> None:
    """Run `mlx_lm.server`, whose name and arguments are this script's arguments."""
    del sys.argv[0]
    routes = Routes(os.environ[KEY_VARIABLE], Status(instance=secrets.token_hex(8)))
    folder = os.environ.get(FOLDER_VARIABLE)
    reason = os.environ.get(PLAIN_VARIABLE)
    if folder and not reason:
        routes.serve(_saver(Path(folder)), _start_plain)
    else:
        routes.serve_plain(reason or "it was started without the store")

    from mlx_lm import server

    server.main()


def _saver(folder: Path) -> Saver:
    """Put the hooks in place. If the server lacks something that they need, start plain."""
    try:
        from .trial import TriedSaver

        return TriedSaver(folder)
    except Exception as error:
        _start_plain(f"this version of mlx-lm does not fit its launcher ({error!r})")


def _start_plain(reason: str) -> NoReturn:
    """Start again with no hooks. Taking them out would not bring back a thread that they killed."""
    print(f"milepost: mlx-lm runs plain, and saves nothing: {reason}", file=sys.stderr, flush=True)
    os.environ[PLAIN_VARIABLE] = reason
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


if __name__ == "__main__":
    main()
