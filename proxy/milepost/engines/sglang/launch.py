"""The command line of `sglang serve`, for `milepost run`."""

import re
from typing import Self

from milepost.engines.launch import Additions, Flag, Keying
from milepost.engines.paged_launch import PagedLauncher

REPORT = Flag(("--enable-cache-report",), switch=True)


class SglangLauncher(PagedLauncher):
    """The launcher of SGLang, which gets a private key.

    It reads a key from no variable, and other users can see a flag. So its key goes into a private
    copy of its config file.
    """

    program = re.compile(r"sglang(\.launch_server)?")
    key_flag = Flag(("--api-key",))
    model_flag = Flag(("--model-path", "--model"))
    refused = (
        Flag(("--grpc-port",), "SGLANG_GRPC_PORT"),  # it would go around Milepost, and its key
        Flag(("--ssl-ca-certs",)),
        Flag(("--ssl-keyfile-password",)),
        Flag(("--enable-ssl-refresh",), switch=True),
    )
    default_port = 30000

    def prepare(self, additions: Additions) -> None:
        """Add the private key, and the flag for counts. Raises OSError."""
        super().prepare(additions)
        private: dict[str, str] = {}
        # A script may name a config file of its own, and the server refuses a second.
        if additions.guarded or self._may_take_key(additions):
            private["api-key"] = additions.key
            self.keys.append(additions.key)
        self._copy_config(additions.folder, private)
        if self._value(REPORT) is None:
            self.command.add(*REPORT.names)

    def rules_out_other_keys(self, running: Self) -> bool:
        """Return True: it has only one key, so one of the user's would refuse the private one."""
        return True

    def _may_take_key(self, additions: Additions) -> bool:
        return self.sees_all_flags and additions.keying is not Keying.NONE

    def _take_keys(self) -> list[str]:
        """Return the key that takes effect, which is the last."""
        key = self._value(self.key_flag)
        self.command.take(self.key_flag)
        if not key:
            return []
        return [key]
