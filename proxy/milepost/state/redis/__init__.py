"""Share the ledger between replicas through one log of changes in Redis.

`shared` decides what to send and when, `outbox` holds what Redis has yet to confirm, `reader` applies what others
wrote, and `log` speaks to the script in `log.lua`.
"""
