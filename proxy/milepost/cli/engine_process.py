"""Run an engine as a child process that cannot outlive Milepost."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from milepost.config.errors import ConfigError, quoted

STOP_TIMEOUT = 5.0  # between SIGTERM and SIGKILL
# The shell waits for its input to close, which it does however Milepost ends. `kill 0` then reaches
# the whole process group, grandchildren included.
GUARD = ("/bin/sh", "-c", "trap '' INT TERM HUP; read _; kill -KILL 0")


class EngineProcess:
    """The engine's process, which writes to Milepost's own stdout and stderr.

    It has a process group of its own, so that Ctrl-C does not stop it before its slots are saved. A
    shell leads that group and kills it when Milepost is gone. Linux has a signal for a parent's
    death, but macOS has none, and it would not reach a router's children.
    """

    def __init__(self, words: Sequence[str], environ: Mapping[str, str]) -> None:
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, env={}, process_group=0)
        try:
            # Milepost's own descriptors close by themselves. Those that the user's shell gave it
            # are for the engine.
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                env=environ,
                process_group=self._guard.pid,
                close_fds=False,
            )
        except OSError as error:
            self._guard.communicate()
            raise ConfigError(f"cannot run {quoted(words[0])}: {error.strerror}") from None
        self._process = process
        self.pid = process.pid
        # Its result is the exit status, negative for a signal.
        self.exited = asyncio.create_task(asyncio.to_thread(process.wait))

    async def stop(self) -> None:
        """End the engine if it still runs, and whatever it has started."""
        with suppress(ProcessLookupError):
            self._process.terminate()
        try:
            await asyncio.wait([self.exited], timeout=STOP_TIMEOUT)
        finally:
            self.kill()
        await asyncio.to_thread(self._guard.communicate)
        await self.exited

    def kill(self) -> None:
        """End the engine and whatever it has started at once, even if stopped or stuck."""
        for process in self._family():  # a wrapper such as `timeout` makes a group of its own
            with suppress(psutil.Error):
                process.kill()
        if self._guard.returncode is None:  # once it has been reaped, its number may be another's
            # macOS raises PermissionError for a group of zombies.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)

    def _family(self) -> list[psutil.Process]:
        """List the engine's process and its descendants, or nothing once it has ended."""
        if self._process.returncode is None:
            with suppress(psutil.Error):
                engine = psutil.Process(self.pid)
                return [engine, *engine.children(recursive=True)]
        return []
