"""The record of who holds what, and of the work in progress.

The *ledger* has all that decisions read. It changes only by applying *changes*, which are plain
values, so replicas that apply the same changes agree.

- `local` is the way to change the ledger, and `redis` adds sharing through one log.
- `queue` makes a request wait for its lease.
- `user_keys` and `usage` hold the users' keys, and what each has used.
- `wire` is the stored schema, and the `*_file` modules keep parts of the ledger on disk.
- `system_prompts` is outside the ledger: it has the text that `--repair system-prompt` needs.
"""
